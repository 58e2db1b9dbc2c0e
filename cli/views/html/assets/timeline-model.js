// The timeline's spans and tracks, and what is in view.

const PHASES = ["queue", "prepare", "exec", "async", "gpu_wait", "gpu"];
const BEFORE = { queue: [], prepare: ["queue"], exec: ["queue", "prepare"], async: ["queue", "prepare", "exec"] };
Object.assign(BEFORE, { gpu_wait: BEFORE.exec, gpu: [...BEFORE.exec, "gpu_wait"], total: [] });
const WAIT_ON = { exec: "queue", gpu: "gpu_wait" }; // by a track's phase
const SHORTEST_VIEW_NS = 100;

const { labels, waits, whole, generations, prefills, causes, holders } = data.timeline;

// In the columns, -1 is what was not measured. A column with one value is that value.
function spanAt(row, at) {
  const { columns, trace_ids, span_ids } = data.timeline.spans;
  const span = { row, id: span_ids.slice(16 * at, 16 * at + 16), inside: [] };
  for (const name in columns) span[name] = columns[name][at] ?? columns[name];
  [span.name, span.colour] = labels[span.label];
  span.trace = trace_ids.slice(32 * span.trace, 32 * span.trace + 32);
  span.kind = data.timeline.kinds[span.kind];
  span.result = data.timeline.results[span.result];
  span.isUnit = ["request", "step", "group"].includes(span.kind);
  span.generation = generations[row];
  span.prefill = prefills[row]; // of an iteration: its prefilling tasks, their time, and its overlap with the last
  return span;
}

const spans = new Map(data.timeline.spans.rows.map((row, at) => [row, spanAt(row, at)]));
for (const span of spans.values()) (span.unit = spans.get(span.unit))?.inside.push(span);

const failed = data.timeline.failures
  .flatMap(({ error, rows, knows_if_run }) => rows.map((row) => Object.assign(spans.get(row), { error, mayHaveRun: !knows_if_run })))
  .sort((a, b) => a.start - b.start);

function interval(span, phase) {
  const start = BEFORE[phase].reduce((time, earlier) => time + Math.max(0, span[earlier]), span.start);
  return [start, start + Math.max(0, span[phase])];
}

// The bars of whole spans are given by row. Those of execs have an id, and stand for a batch's slowest member.
function barAt(phase, number, level) {
  const id = phase === "total" ? null : number;
  const span = spans.get(id === null ? number : data.timeline.execs.row[id]);
  const [name, colour] = labels[id === null ? span.label : data.timeline.execs.label[id]];
  const [start, end] = interval(span, phase);
  // The recording has how long the prefills took, and not when, so they come first once the last iteration is over.
  const [, prefillNs, overlap] = span.prefill ?? [0, 0, 0];
  const prefill = [Math.max(start, span.start + overlap), Math.min(end, span.start + overlap + prefillNs)];
  return { id, span, start, end, prefill, name, colour, level, times: id !== null && span.batch > 1 ? ` ×${span.batch}` : "" };
}

const tracks = data.timeline.tracks.map(({ name, phase, bars, levels }) => ({
  name,
  phase,
  levels: levels.reduce((most, level) => Math.max(most, level + 1), 1),
  bars: bars.map((number, at) => barAt(phase, number, levels[at])),
}));

const extent = [0, data.span_ns];
for (const { start, total, kind } of spans.values()) {
  if (kind === "group" || kind === "part") continue; // a profiler's range may begin long before its first kernel
  extent[0] = Math.min(extent[0], start);
  extent[1] = Math.max(extent[1], start + total);
}

const inRuns = (runs = []) => runs.flatMap(([first, last]) => Array.from({ length: last - first + 1 }, (_, at) => first + at));

const view = {
  from: extent[0],
  to: extent[1],
  subject: 0,
  listed: [], // the spans in the list, and among the markers
  selected: null,
  lit: {}, // by the phase of the wait, the ids of the bars that the selection waited behind
  own: new Set(), // the ids of the bars of a unit's tasks, or of a generation's iterations
  heldUp: new Set(), // and of those that held it up

  get length() {
    return this.to - this.from;
  },

  show(from, to) {
    const margin = (extent[1] - extent[0]) * 0.02;
    const [first, last] = [extent[0] - margin, extent[1] + margin];
    const length = Math.max(SHORTEST_VIEW_NS, Math.min(to - from, last - first));
    this.from = Math.max(first, Math.min((from + to - length) / 2, last - length));
    this.to = this.from + length;
  },

  // Without a point to zoom around, it keeps the selection in view.
  zoom(factor, around) {
    const [start, end] = this.selected ? interval(this.selected, "total") : [Infinity, Infinity];
    const [first, last] = [Math.max(start, this.from), Math.min(end, this.to)];
    around ??= first <= last ? (first + last) / 2 : (this.from + this.to) / 2;
    this.show(around - (around - this.from) * factor, around + (this.to - around) * factor);
  },

  pan(ns) {
    this.show(this.from + ns, this.to + ns);
  },

  isOfSubject(span) {
    return !this.subject || span.subject === this.subject || span.unit?.subject === this.subject;
  },

  // Whether a span is the selection's unit or is in the selected one. The same step on another rank counts too.
  isAround(span) {
    const [unit, { selected }] = [span.isUnit ? span : span.unit, this];
    if (!unit || !selected) return false;
    return span === selected.unit || unit === selected || (selected.step_number > 0 && unit.step_number === selected.step_number);
  },

  select(span) {
    const family = span ? [span, ...span.inside] : [];
    const gather = (barsOf) => new Set(family.flatMap(barsOf));
    this.selected = span;
    this.own = gather((each) => [each.bar, ...inRuns(each.generation?.own)]);
    this.heldUp = gather(({ row }) => inRuns(holders[row]));
    for (const wait of Object.values(WAIT_ON)) this.lit[wait] = gather(({ row }) => waits[row]?.lit[wait] ?? []);
  },
};

const slowestOf = (subject) => data.timeline.slowest[subject].map((row) => spans.get(row));
const failedOfSubject = () => failed.filter((span) => view.isOfSubject(span));

// How a span ended, unless that was well.
function outcome(span) {
  const neverRan = span.kind === "task" && span.exec < 0 && span.async < 0 && span.queue === span.total && !span.mayHaveRun;
  const result = span.error && span.error !== "unknown" ? `failed: ${span.error}` : !["ok", "unknown"].includes(span.result) && span.result;
  return [result, neverRan && "never ran"].filter(Boolean).join(", ");
}
