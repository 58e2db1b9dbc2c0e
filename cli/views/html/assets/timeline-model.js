// The timeline's tasks and tracks, and what is in view.

const PHASES = ["queue", "prepare", "exec", "async", "gpu_wait", "gpu"];
const BEFORE = { queue: [], prepare: ["queue"], exec: ["queue", "prepare"], async: ["queue", "prepare", "exec"] };
Object.assign(BEFORE, { gpu_wait: BEFORE.exec, gpu: [...BEFORE.exec, "gpu_wait"] });
const WAIT_ON = { exec: "queue", gpu: "gpu_wait" }; // by a track's phase
const SHORTEST_VIEW_NS = 100;

const { labels, waits, whole, generations, prefills } = data.timeline;

// In the columns, -1 is what was not measured.
const tasks = new Map(
  data.timeline.tasks.row.map((row, at) => {
    const task = Object.fromEntries(Object.entries(data.timeline.tasks).map(([name, column]) => [name, column[at]]));
    [task.name, task.colour] = labels[task.label];
    task.generation = generations[row];
    task.prefill = prefills[row]; // of an iteration: its prefilling tasks, their time, and its overlap with the last
    return [row, task];
  }),
);
const slowest = data.timeline.slowest.map((row) => tasks.get(row));

function interval(task, phase) {
  const start = BEFORE[phase].reduce((time, earlier) => time + Math.max(0, task[earlier]), task.start);
  return [start, start + Math.max(0, task[phase])];
}

const tracks = data.timeline.tracks.map(({ name, phase, execs, levels }) => ({
  name,
  phase,
  levels: levels.reduce((most, level) => Math.max(most, level + 1), 1),
  bars: execs.map((id, at) => {
    const task = tasks.get(data.timeline.execs.row[id]);
    const [label, colour] = labels[data.timeline.execs.label[id]];
    const [start, end] = interval(task, phase);
    // The recording has how long the prefills took, and not when, so they come first once the last iteration is over.
    const [, prefillNs, overlap] = task.prefill ?? [0, 0, 0];
    const prefill = [Math.max(start, task.start + overlap), Math.min(end, task.start + overlap + prefillNs)];
    return { id, task, start, end, prefill, colour, level: levels[at], text: task.batch > 1 ? `${label} ×${task.batch}` : label };
  }),
}));

const extent = [0, data.span_ns];
for (const { start, total } of tasks.values()) {
  extent[0] = Math.min(extent[0], start);
  extent[1] = Math.max(extent[1], start + total);
}

const view = {
  from: extent[0],
  to: extent[1],
  selected: null,
  lit: {}, // by the phase of the wait, the ids of the bars that the selected task waited behind
  own: new Set(), // the ids of the selected generation's iterations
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

  zoom(factor, around = (this.from + this.to) / 2) {
    this.show(around - (around - this.from) * factor, around + (this.to - around) * factor);
  },

  pan(ns) {
    this.show(this.from + ns, this.to + ns);
  },

  select(task) {
    this.selected = task;
    this.lit = Object.fromEntries(Object.entries(waits[task?.row]?.lit ?? {}).map(([wait, ids]) => [wait, new Set(ids)]));
    const inRuns = (runs = []) => new Set(runs.flatMap(([first, last]) => Array.from({ length: last - first + 1 }, (_, at) => first + at)));
    [this.own, this.heldUp] = [inRuns(task?.generation?.own), inRuns(task?.generation?.waited_for)];
  },
};
