// Draw the timeline. The canvas is only as tall as its frame, which scrolls the tracks under a fixed head.

const RULER = 24;
const MARKERS = 20;
const HAS_STREAMS = tracks.some(({ phase }) => phase === "gpu");
const SELECTION_TOP = RULER + MARKERS * (failed.length ? 2 : 1) + 4;
const HEAD = SELECTION_TOP + (HAS_STREAMS ? 46 : 26);
const PADDING = 5;
const NARROW = 560; // below this width a track's name goes above its bars
const FADED = 0.22;

const frame = byId("lanes");
const canvas = frame.querySelector("canvas");
const pen = canvas.getContext("2d");
const measure = (text) => pen.measureText(text).width;
// Of a kernel, its operator says most, whichever annotation it ran under.
const fitLabel = fitter(Object.values(labels).map(([name]) => name), measure, data.timeline.is_profile ? PARTS[0] : undefined);
const fitTrack = fitter(tracks.map(({ name }) => name), measure, (name) => CUTS[1](name, 22));

const gutter = () => (frame.clientWidth < NARROW ? 0 : 170);
const nsPerPixel = () => view.length / (frame.clientWidth - gutter());

function layOut() {
  let top = HEAD;
  for (const track of tracks) {
    const [middling, thin] = track.phase === "total" ? [4, Math.min(14, 96 / track.levels) | 0] : [8, 6];
    track.step = track.levels <= 3 ? 22 : track.levels <= middling ? 14 : thin;
    track.title = gutter() ? 0 : 15;
    track.height = track.title + track.levels * track.step + 2 * PADDING;
    track.top = top;
    top += track.height;
  }
  byId("lanes-extent").style.height = `${top}px`;
}

let targets = []; // what was last drawn and can be clicked, the topmost last

function fill(colour, x, y, width, height) {
  pen.fillStyle = colour;
  pen.fillRect(x, y, width, height);
}

// Writes the first of the texts that fits.
function write(texts, colour, x, y, room) {
  pen.fillStyle = theme.colour(colour);
  pen.fillText(texts.find((text) => measure(text) <= room) ?? "", x, y);
}

function outline(colour, ...box) {
  pen.save();
  Object.assign(pen, { strokeStyle: theme.colour(colour), lineWidth: 2 }).strokeRect(...box);
  pen.restore();
}

// Gives the left edge and the width of a period, cut to the view; nothing if it is out of view.
function projection() {
  const [left, scale] = [gutter(), nsPerPixel()];
  return (start, end) => {
    if (end < view.from || start > view.to) return null;
    const from = Math.max(start, view.from);
    return [left + (from - view.from) / scale, Math.max(1, (Math.min(end, view.to) - from) / scale)];
  };
}

function ticks() {
  const rough = nsPerPixel() * 95;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(1, [1, 2, 5, 10].find((factor) => factor * power >= rough) * power);
  const first = Math.ceil(view.from / step);
  return [step, Array.from({ length: Math.floor(view.to / step) - first + 1 }, (_, at) => (first + at) * step)];
}

function paintIncomplete(project, height) {
  let since = -Infinity;
  pen.save();
  pen.beginPath();
  for (const [start, end] of [...whole, [Infinity, Infinity]]) {
    const gap = start > since && project(since, start);
    if (gap) pen.rect(gap[0], HEAD, gap[1], height);
    since = Math.max(since, end);
  }
  pen.clip();
  pen.beginPath();
  for (let x = -height; x < frame.clientWidth; x += 8) {
    pen.moveTo(x, height);
    pen.lineTo(x + height, 0);
  }
  pen.strokeStyle = theme.colour("muted", 0.3);
  pen.stroke();
  pen.restore();
}

const isSelected = (bar) => (bar.id === null ? bar.span === view.selected : bar.id === view.selected?.bar);

function paintBar(bar, track, [x, width], y, project) {
  const height = track.step - (track.step > 6 ? 2 : 1);
  const selected = isSelected(bar);
  const own = selected || view.own.has(bar.id) || view.isAround(bar.span);
  const lit = !own && (view.lit[WAIT_ON[track.phase]]?.has(bar.id) || view.heldUp.has(bar.id));
  const faded = view.selected ? !own && !lit : !view.isOfSubject(bar.span) && !bar.span.prefill;
  const inside = width > 3 ? width - 0.75 : width;
  const hasFailed = bar.span.result === "failed";
  fill(theme.colour(hasFailed ? "danger" : bar.colour, faded ? FADED : 1), x, y, inside, height);
  const prefill = bar.prefill[1] > bar.prefill[0] && project(...bar.prefill);
  if (prefill) {
    const part = [prefill[0], y, Math.min(prefill[1], x + inside - prefill[0]), height];
    pen.clearRect(...part); // or a faded bar would show through
    fill(theme.colour("prefill", faded ? FADED : 1), ...part);
  }
  if (selected || (lit && width > 4)) outline(selected ? "text" : WAIT_ON[track.phase], x, y, width, height);
  if (height >= 12 && width >= 32) {
    const name = fitLabel(bar.name, width - 10);
    write([name + bar.times, name], faded ? "muted" : "card", x + 5, y + height / 2, width - 10);
  }
  const took = duration(bar.end - bar.start);
  const text = () => [bar.name + bar.times, bar.id === null ? `${took} in all` : `${track.phase} ${took} on ${track.name}`, outcome(bar.span)];
  targets.push({ x, y, width, height, span: selected ? view.selected : bar.span, text });
}

function paintTrack(track, project) {
  const [top, { height }] = [track.top - frame.scrollTop, track];
  if (top + height < HEAD || top > frame.clientHeight) return;
  fill(theme.colour("line"), 0, top, frame.clientWidth, 1);
  const waitPhase = WAIT_ON[track.phase];
  const holds = ({ id }) => id === view.selected.bar || view.lit[waitPhase].has(id);
  if (view.selected?.[waitPhase] > 0 && track.bars.some(holds)) {
    const band = project(...interval(view.selected, waitPhase));
    if (band) fill(theme.colour(waitPhase, 0.18), band[0], top + 1, band[1], height - 1);
  }
  const room = (gutter() || frame.clientWidth) - 16;
  write([fitTrack(track.name, room)], "text", 10, top + (track.title ? 11 : PADDING + 10), Infinity);
  targets.push({ x: 0, y: top, width: gutter(), height, text: () => [track.name] });
  let last = null; // painted last, or its neighbours would cover a short one
  for (const bar of track.bars) {
    const place = project(bar.start, bar.end);
    if (!place) continue;
    const paint = () => paintBar(bar, track, place, top + track.title + PADDING + 1 + bar.level * track.step, project);
    if (isSelected(bar)) last = paint;
    else paint();
  }
  last?.();
}

function paintMarkers(title, marked, top, project, mark) {
  write([title], "muted", 10, top + MARKERS / 2 + 1, gutter() - 16);
  for (const span of [...marked.toReversed(), ...marked.filter((each) => each === view.selected)]) {
    const place = project(span.start, span.start);
    if (!place) continue;
    const [x, y] = [place[0], top + 6];
    mark(x, y, span === view.selected && "text", span);
    targets.push({ x: x - 5, y, width: 10, height: 12, span, zoom: true, text: () => [span.name, `${duration(span.total)} in all`, outcome(span)] });
  }
}

function triangle(x, y, colour, span) {
  pen.fillStyle = theme.colour(colour || (span.result === "failed" ? "danger" : span.colour));
  pen.fill(new Path2D(`M${x - 5} ${y}h10l-5 10z`));
}

function cross(x, y, colour) {
  pen.save();
  Object.assign(pen, { strokeStyle: theme.colour(colour || "danger"), lineWidth: 2 }).stroke(new Path2D(`M${x - 4} ${y + 1}l8 8m0 -8l-8 8`));
  pen.restore();
}

function paintSelection(span, project) {
  write([span ? `Selected ${span.kind}` : "Nothing selected"], span ? "text" : "muted", 10, SELECTION_TOP + 9, gutter() - 16);
  for (const phase of !span ? [] : span.isUnit ? ["total"] : PHASES) {
    const onStream = phase.startsWith("gpu");
    const place = span[phase] > 0 && (HAS_STREAMS || !onStream) && project(...interval(span, phase));
    if (!place) continue;
    const [[x, width], y, name] = [place, SELECTION_TOP + (onStream ? 20 : 0), span.isUnit ? span.name : phase];
    const text = `${name} ${duration(span[phase])}`;
    fill(theme.colour(span.isUnit ? "unit" : phase), x, y, width, 18);
    write([text, name], { total: "card", exec: "card", async: "text" }[phase] ?? "ink", x + 5, y + 9, width - 8);
    targets.push({ x, y, width, height: 18, span, text: () => [text] });
  }
  const firstToken = span?.generation?.first_token;
  const mark = firstToken != null && project(span.start + firstToken, span.start + firstToken);
  if (!mark) return;
  fill(theme.colour("gpu"), mark[0] - 1, SELECTION_TOP + 14, 3, 9); // under the text of the phases
  targets.push({ x: mark[0] - 3, y: SELECTION_TOP - 3, width: 6, height: 24, span, text: () => [`first token after ${duration(firstToken)}`] });
}

function paint() {
  layOut();
  const [width, height] = [frame.clientWidth, frame.clientHeight];
  if (!width) return; // a notebook may lay out an output before it shows it
  canvas.style.height = `${height}px`;
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  pen.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(pen, { font: theme.font, textBaseline: "middle" });
  const [project, [step, times]] = [projection(), ticks()];
  const marks = times.map((time) => [time, Math.round(project(time, time)?.[0])]);
  targets = [];
  if (whole) paintIncomplete(project, height);
  marks.forEach(([, x]) => fill(theme.colour("line", 0.6), x, 0, 1, height));
  tracks.forEach((track) => paintTrack(track, project));

  fill(theme.colour("card"), 0, 0, width, HEAD);
  fill(theme.colour("inset"), 0, 0, width, RULER);
  targets.push({ x: 0, y: 0, width, height: HEAD });
  for (const [time, x] of marks) {
    fill(theme.colour("line"), x, 0, 1, HEAD);
    write([instant(time, step)], "muted", x + 4, RULER / 2, width - x - 6);
  }
  paintMarkers("Slowest", slowestOf(view.subject), RULER, project, triangle);
  if (failed.length) paintMarkers("Failed", failedOfSubject(), RULER + MARKERS, project, cross);
  paintSelection(view.selected, project);
  fill(theme.colour("line"), 0, HEAD, width, 1);
  fill(theme.colour("line"), gutter() - 1, 0, 1, height);
  Object.assign(frame.dataset, { from: view.from, to: view.to });
}

// The topmost thing at a point, or else a thin one close by.
function targetAt(x, y) {
  const within = (slack) => (it) => x >= it.x - slack && x <= it.x + it.width + slack && y >= it.y && y <= it.y + it.height;
  return targets.findLast(within(0)) ?? targets.findLast(within(4));
}
