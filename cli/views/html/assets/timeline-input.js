// Pointer and keyboard control of the timeline.

const DRAG_PIXELS = 4;
const tooltip = byId("tooltip");

const viewListeners = [];
let pointer = null; // where it last was on the canvas

function showTooltip() {
  const box = canvas.getBoundingClientRect();
  const target = pointer && !drag?.moved ? targetAt(pointer.x - box.left, pointer.y - box.top) : null;
  canvas.style.cursor = target?.span ? "pointer" : "";
  tooltip.hidden = !target?.text;
  if (tooltip.hidden) return;
  tooltip.textContent = target.text().filter(Boolean).join("\n");
  tooltip.style.left = `${Math.max(0, Math.min(pointer.x + 12, innerWidth - tooltip.offsetWidth - 20))}px`;
  tooltip.style.top = `${pointer.y + 16}px`;
}

let painting = false;
function repaint() {
  if (painting) return;
  painting = true;
  requestAnimationFrame(() => {
    painting = false;
    paint();
    showTooltip(); // something else may now be under the pointer
    viewListeners.forEach((listener) => listener());
  });
}

function select(span) {
  view.select(span);
  describe(span);
  repaint();
}

// Select a span, and scroll its track and its row of the list into view.
function reveal(span) {
  select(span);
  layOut();
  const track = tracks.find(({ bars }) => bars.some((bar) => isSelected(bar) || view.own.has(bar.id)));
  const y = (track?.top ?? HEAD) - frame.scrollTop;
  if (y < HEAD || y > frame.clientHeight - 60) frame.scrollTop += y - HEAD;
  const [list, button] = [byId("slowest"), listButtons.get(span)];
  const offset = button?.offsetTop - list.scrollTop;
  if (offset < 0 || offset > list.clientHeight - button?.offsetHeight) list.scrollTop += offset - list.clientHeight / 2;
}

function visit(span) {
  reveal(span);
  // One that was refused took no time, and is explained by what ran meanwhile.
  const length = span.result === "failed" && span.exec < 0 && !span.isUnit ? Math.max(span.total, data.span_ns / 50) : span.total;
  const margin = (length - span.total) / 2;
  view.show(span.start - margin - length * 0.25, span.start + span.total + margin + length * 0.15);
}

function goToTimeline() {
  byId("timeline").scrollIntoView();
  frame.focus({ preventScroll: true });
}

function step(by) {
  const at = view.listed.indexOf(view.selected);
  if (view.listed.length) visit(at < 0 ? view.listed[0] : view.listed.at((at + by) % view.listed.length));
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
  if (inList) listButtons.get(view.selected)?.focus();
});

for (const [id, key] of [["zoom-in", "+"], ["zoom-out", "-"], ["zoom-all", "0"]]) {
  byId(id).addEventListener("click", () => act(key));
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
  pointer = { x: event.clientX, y: event.clientY };
  showTooltip();
});

// A click on nothing leaves the selection, as it is often the start of a double click or of a drag.
canvas.addEventListener("pointerup", (event) => {
  const target = drag && !drag.moved && targetAt(event.offsetX, event.offsetY);
  if (target?.span) (target.zoom ? visit : select)(target.span);
  drag = null;
});
canvas.addEventListener("pointercancel", () => (drag = null));
canvas.addEventListener("pointerleave", () => {
  pointer = null;
  showTooltip();
});

addEventListener("scroll", showTooltip);
frame.addEventListener("scroll", repaint);
new ResizeObserver(repaint).observe(frame);
theme.painters.push(repaint);
