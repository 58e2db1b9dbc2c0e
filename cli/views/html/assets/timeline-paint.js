// Draw the timeline. The canvas is only as tall as its frame, which scrolls the tracks under a fixed head.

const RULER = 24;
const MARKERS = 22;
const HAS_STREAMS = tracks.some(({ phase }) => phase === "gpu");
const REQUEST = HAS_STREAMS ? 50 : 30;
const HEAD = RULER + MARKERS + REQUEST;
const PADDING = 5;

const frame = byId("lanes");
const canvas = frame.querySelector("canvas");
const pen = canvas.getContext("2d");

let fullHeight = HEAD;
for (const track of tracks) {
  track.step = track.levels <= 3 ? 22 : track.levels <= 8 ? 14 : 6;
  track.top = fullHeight;
  fullHeight += track.levels * track.step + 2 * PADDING;
}
byId("lanes-extent").style.height = `${fullHeight}px`;

const gutter = () => Math.min(170, Math.round(frame.clientWidth * 0.27));
const nsPerPixel = () => view.length / (frame.clientWidth - gutter());

let targets = []; // what was last drawn and can be clicked, the topmost last

function fill(colour, x, y, width, height) {
  pen.fillStyle = colour;
  pen.fillRect(x, y, width, height);
}

function write(text, colour, x, y, room) {
  if (room < 24) return;
  let length = Math.min(text.length, Math.floor(room / 4));
  // Long names often differ only at their end.
  const shown = () => (length < text.length ? `${text.slice(0, length >> 1)}…${text.slice(text.length - ((length + 1) >> 1))}` : text);
  while (length > 0 && pen.measureText(shown()).width > room) length -= 1;
  pen.fillStyle = colour;
  pen.fillText(shown(), x, y);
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

function paintBar(bar, track, [x, width], y, project) {
  const height = track.step - 2;
  const own = view.selected?.bar === bar.id;
  const lit = view.lit[WAIT_ON[track.phase]]?.has(bar.id) || view.heldUp.has(bar.id);
  const faded = view.selected && !own && !lit && !view.own.has(bar.id);
  const inside = width > 3 ? width - 0.75 : width;
  fill(theme.colour(bar.colour, faded ? 0.22 : 1), x, y, inside, height);
  const prefill = bar.prefill[1] > bar.prefill[0] && project(...bar.prefill);
  if (prefill) {
    const part = [prefill[0], y, Math.min(prefill[1], x + inside - prefill[0]), height];
    pen.clearRect(...part); // or a faded bar would show through
    fill(theme.colour("prefill", faded ? 0.22 : 1), ...part);
  }
  if (own || (lit && width > 4)) {
    pen.strokeStyle = theme.colour(own ? "text" : WAIT_ON[track.phase]);
    pen.lineWidth = 2;
    pen.strokeRect(x, y, width, height);
    pen.lineWidth = 1;
  }
  if (height >= 12 && width >= 32) write(bar.text, theme.colour(faded ? "muted" : "card"), x + 5, y + height / 2, width - 8);
  const text = () => `${bar.text}\n${track.phase} ${duration(bar.end - bar.start)} on ${track.name}`;
  targets.push({ x, y, width, height, task: own ? view.selected : bar.task, text });
}

function paintTrack(track, project) {
  const [top, height] = [track.top - frame.scrollTop, track.levels * track.step + 2 * PADDING];
  if (top + height < HEAD || top > frame.clientHeight) return;
  fill(theme.colour("line"), 0, top, frame.clientWidth, 1);
  write(track.name, theme.colour("text"), 10, top + PADDING + 10, gutter() - 16);
  targets.push({ x: 0, y: top, width: gutter(), height, text: () => track.name });
  const waitPhase = WAIT_ON[track.phase];
  const holds = (id) => id === view.selected.bar || view.lit[waitPhase]?.has(id);
  if (view.selected?.[waitPhase] > 0 && track.bars.some(({ id }) => holds(id))) {
    const band = project(...interval(view.selected, waitPhase));
    if (band) fill(theme.colour(waitPhase, 0.18), band[0], top + 1, band[1], height - 1);
  }
  let last = null; // painted last, or its neighbours would cover a short one
  for (const bar of track.bars) {
    const place = project(bar.start, bar.end);
    if (!place) continue;
    const paint = () => paintBar(bar, track, place, top + PADDING + 1 + bar.level * track.step, project);
    if (bar.id === view.selected?.bar) last = paint;
    else paint();
  }
  last?.();
}

function paintMarkers(project) {
  write("Slow tasks", theme.colour("muted"), 10, RULER + MARKERS / 2, gutter() - 16);
  for (const task of slowest.toReversed()) {
    const place = project(task.start, task.start);
    if (!place) continue;
    const [x, y] = [place[0], RULER + 6];
    pen.fillStyle = theme.colour(task === view.selected ? "text" : task.colour);
    pen.fill(new Path2D(`M${x - 5} ${y}h10l-5 10z`));
    targets.push({ x: x - 5, y, width: 10, height: 12, task, zoom: true, text: () => `${task.name}\n${duration(task.total)} in all` });
  }
}

function paintRequest(task, project) {
  const top = RULER + MARKERS + 4;
  write(task ? "Selected task" : "Nothing selected", theme.colour(task ? "text" : "muted"), 10, top + 9, gutter() - 16);
  for (const phase of task ? PHASES : []) {
    const onStream = phase.startsWith("gpu");
    const place = task[phase] > 0 && (HAS_STREAMS || !onStream) && project(...interval(task, phase));
    if (!place) continue;
    const [[x, width], y, text] = [place, top + (onStream ? 20 : 0), `${phase} ${duration(task[phase])}`];
    fill(theme.colour(phase), x, y, width, 18);
    write(text, theme.colour({ exec: "card", async: "text" }[phase] ?? "ink"), x + 5, y + 9, width - 8);
    targets.push({ x, y, width, height: 18, task, text: () => text });
  }
  const firstToken = task?.generation?.first_token;
  const mark = firstToken != null && project(task.start + firstToken, task.start + firstToken);
  if (!mark) return;
  fill(theme.colour("danger"), mark[0] - 1, top + 14, 3, 9); // under the text of the phases
  targets.push({ x: mark[0] - 3, y: top - 3, width: 6, height: 24, task, text: () => `first token after ${duration(firstToken)}` });
}

function paint() {
  const [width, height] = [frame.clientWidth, frame.clientHeight];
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
    write(instant(time, step), theme.colour("muted"), x + 4, RULER / 2, width - x > 56 ? 90 : 0);
  }
  paintMarkers(project);
  paintRequest(view.selected, project);
  fill(theme.colour("line"), gutter() - 1, 0, 1, height);
  Object.assign(frame.dataset, { from: view.from, to: view.to });
}

// The topmost thing at a point, or else a thin one close by.
function targetAt(x, y) {
  const within = (slack) => (it) => x >= it.x - slack && x <= it.x + it.width + slack && y >= it.y && y <= it.y + it.height;
  return targets.findLast(within(0)) ?? targets.findLast(within(4));
}
