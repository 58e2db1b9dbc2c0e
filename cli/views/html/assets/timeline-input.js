// Pointer and keyboard control of the timeline.

const DRAG_PIXELS = 4;
const tooltip = byId("tooltip");

let painting = false;
function repaint() {
  if (painting) return;
  painting = true;
  requestAnimationFrame(() => {
    painting = false;
    paint();
  });
}

function select(task) {
  view.select(task);
  describe(task);
  repaint();
}

function visit(task) {
  select(task);
  view.show(task.start - task.total * 0.25, task.start + task.total * 1.15);
  const track = tracks.find(({ bars }) => bars.some(({ id }) => id === task.bar || view.own.has(id)));
  const y = (track?.top ?? HEAD) - frame.scrollTop;
  if (y < HEAD || y > frame.clientHeight - 30) frame.scrollTop += y - HEAD;
  const [list, button] = [byId("slowest"), slowButtons.get(task)];
  const offset = button.offsetTop - list.scrollTop;
  if (offset < 0 || offset > list.clientHeight - button.offsetHeight) list.scrollTop += offset - list.clientHeight / 2;
}

function step(by) {
  const at = slowest.indexOf(view.selected);
  visit(at < 0 ? slowest[0] : slowest.at((at + by) % slowest.length));
}

const ACTIONS = {
  ArrowLeft: () => view.pan(-view.length / 5),
  ArrowRight: () => view.pan(view.length / 5),
  "+": () => view.zoom(0.5),
  "=": () => view.zoom(0.5),
  "-": () => view.zoom(2),
  0: () => view.show(...extent),
  n: () => step(1),
  p: () => step(-1),
  Escape: () => select(null),
};

function act(key) {
  ACTIONS[key]();
  repaint();
}

byId("timeline").addEventListener("keydown", (event) => {
  const inList = byId("slowest").contains(event.target);
  const key = (inList && { ArrowDown: "n", ArrowUp: "p" }[event.key]) || (event.key.length > 1 ? event.key : event.key.toLowerCase());
  if (!(key in ACTIONS) || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  act(key);
  if (inList) slowButtons.get(view.selected)?.focus();
});

for (const [id, key] of [["zoom-in", "+"], ["zoom-out", "-"], ["zoom-all", "0"]]) {
  byId(id).addEventListener("click", () => act(key));
}

slowButtons.forEach((button, task) => button.addEventListener("click", () => visit(task)));

for (const button of byId("findings").querySelectorAll("button")) {
  button.addEventListener("click", () => {
    visit(tasks.get(Number(button.dataset.row)));
    byId("timeline").scrollIntoView();
    frame.focus({ preventScroll: true });
  });
}

// A plain wheel scrolls the page, as it does everywhere else. A pinch arrives as a wheel with Ctrl.
canvas.addEventListener("wheel", (event) => {
  if (event.ctrlKey || event.metaKey) {
    const around = view.from + Math.max(0, event.offsetX - gutter()) * nsPerPixel();
    view.zoom(Math.exp(Math.max(-50, Math.min(50, event.deltaY)) / 100), around);
  } else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
    view.pan(event.deltaX * nsPerPixel());
  } else return;
  event.preventDefault();
  repaint();
}, { passive: false });

let drag = null;

canvas.addEventListener("pointerdown", (event) => {
  if (event.button !== 0) return;
  drag = { x: event.clientX, moved: false };
  canvas.setPointerCapture(event.pointerId);
});

canvas.addEventListener("pointermove", (event) => {
  if (drag && (drag.moved ||= Math.abs(event.clientX - drag.x) > DRAG_PIXELS)) {
    view.pan((drag.x - event.clientX) * nsPerPixel());
    drag.x = event.clientX;
    repaint();
  }
  const target = drag ? null : targetAt(event.offsetX, event.offsetY);
  canvas.style.cursor = target?.task ? "pointer" : "";
  tooltip.hidden = !target?.text;
  if (tooltip.hidden) return;
  tooltip.textContent = target.text();
  tooltip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - 340))}px`;
  tooltip.style.top = `${event.clientY + 16}px`;
});

canvas.addEventListener("pointerup", (event) => {
  if (drag && !drag.moved) {
    const target = targetAt(event.offsetX, event.offsetY);
    (target?.zoom ? visit : select)(target?.task ?? null);
  }
  drag = null;
});
canvas.addEventListener("pointercancel", () => (drag = null));
canvas.addEventListener("pointerleave", () => (tooltip.hidden = true));

frame.addEventListener("scroll", repaint);
new ResizeObserver(repaint).observe(frame);
theme.painters.push(repaint);
if (data.timeline.opening === null) select(null);
else visit(tasks.get(data.timeline.opening));
