// What the charts share, and those of queue depth, batch size and the devices' health. They are drawn by uPlot.

const CHART_HEIGHT = 210;
const DOUBLE_CLICK_MS = 250;
const WHOLE_STEPS = [...Array(19).keys()].flatMap((power) => [1, 2, 5].map((step) => step * 10 ** power));

function axis(options) {
  const rule = { stroke: () => theme.colour("line"), width: 1 };
  return { font: theme.font, stroke: () => theme.colour("muted"), grid: rule, ticks: { show: false }, ...options };
}

const timeAxis = () =>
  axis({
    size: 28,
    space: 70,
    incrs: WHOLE_STEPS,
    values: (_plot, ticks, _axis, _space, step) => ticks.map((ns) => instant(ns, step)),
  });

// A point stands for a step of time, of which `before` is the part that precedes it.
function timeSeries(step, before) {
  const period = (ns) => [-before, 1 - before].map((part) => instant(Math.round(ns + part * step()), step() / 2)).join(" to ");
  return { label: "From", value: (_plot, ns) => (ns == null ? "–" : period(ns)) };
}

// Ticks at 1, 2 and 5 times a power of ten, thinned as the range grows.
function logAxis(size, format) {
  const splits = (_plot, _axis, low, high) => {
    const decades = Math.log10(high / low);
    const steps = decades < 0.6 ? [1, 2, 3, 4, 6, 8] : decades < 2.2 ? [1, 2, 5] : [1];
    const ticks = Array.from({ length: 16 }, (_, power) => steps.map((step) => step * 10 ** power)).flat();
    return ticks.filter((tick) => tick >= low && tick <= high);
  };
  return axis({ size, splits, filter: (_plot, ticks) => ticks, values: (_plot, ticks) => ticks.map(format) });
}

const durationAxis = (size) => logAxis(size, (ns) => duration(ns).replace(/\.0+ /, " "));
const compact = (count) => count.toLocaleString("en", { notation: "compact" });
const countAxis = () => axis({ size: 44, incrs: WHOLE_STEPS, values: (_plot, ticks) => ticks.map(compact) });
const fromZero = { range: (_plot, _low, high) => [0, (high || 1) * 1.08] };
const logarithmic = { distr: 3, range: (_plot, low, high) => [(low || 1) / 1.45, (high || 1) * 1.45] };

function line(label, colour, value, options = {}) {
  const stroke = () => theme.colour(colour);
  return { label, colour, stroke, width: 1.5, value: (_plot, number) => value(number), points: { show: false }, ...options };
}

const timeListeners = []; // each is told the chart, and the instant in it that was clicked

function chart(id, options, columns) {
  const frame = byId(id);
  const size = () => ({ width: frame.clientWidth, height: CHART_HEIGHT });
  const markers = { width: 0, fill: (plot, at) => plot.series[at].colour && `var(--${plot.series[at].colour})` };
  const plot = new uPlot({ ...size(), cursor: { y: false }, legend: { markers }, ...options }, columns, frame);
  new ResizeObserver(() => plot.setSize(size())).observe(frame);
  theme.painters.push(() => plot.redraw(false));
  return plot;
}

function timeChart(id, scales, options, columns) {
  const plot = chart(id, { scales: { x: { time: false }, ...scales }, ...options }, columns);
  byId(id).classList.toggle("leads", Boolean(data.timeline));
  let pending; // a double click only undoes the chart's zoom
  plot.over.addEventListener("click", (event) => {
    clearTimeout(pending);
    const time = plot.posToVal(event.clientX - plot.over.getBoundingClientRect().left, "x");
    if (event.detail < 2) pending = setTimeout(() => timeListeners.forEach((listener) => listener(plot, time)), DOUBLE_CLICK_MS);
  });
  return plot;
}

// Each of `series` has a name and a colour, and a column with a value for each step of time.
function stepChart(id, bin_ns, series, columns) {
  const closed = columns.map((column) => [...column, column.at(-1)]); // or the last step would have no width
  const times = closed[0].map((_, bin) => bin * bin_ns);
  const area = ({ name, colour }) => {
    const fill = () => theme.colour(colour, 0.14);
    return line(name, colour, amount, { fill, width: 1.25, paths: uPlot.paths.stepped({ align: 1, alignGaps: 1 }) });
  };
  const options = { axes: [timeAxis(), countAxis()], series: [timeSeries(() => bin_ns, 0), ...series.map(area)] };
  timeChart(id, { y: fromZero }, options, [times, ...closed]);
}

function healthChart({ times, lines }, number) {
  const percent = (share) => (share == null ? "–" : `${Math.round(100 * share)}%`);
  const paths = uPlot.paths.stepped({ align: 1, alignGaps: 1 });
  const series = lines.map(({ name, colour }) =>
    line(name, colour, percent, { paths, fill: name === "throttled" ? () => theme.colour(colour, 0.14) : undefined }),
  );
  const axes = [timeAxis(), axis({ size: 48, incrs: [0.25], values: (_plot, ticks) => ticks.map(percent) })];
  const at = { label: "From", value: (_plot, ns) => (ns == null ? "–" : instant(ns, 1e8)) };
  const scales = { y: { range: (_plot, _low, high) => [0, Math.max(1, high) * 1.04] } };
  timeChart(`health-${number}`, scales, { axes, series: [at, ...series] }, [times, ...lines.map(({ shares }) => shares)]);
}

data.health.forEach(healthChart);
if (data.depth) {
  const { bin_ns, queues } = data.depth;
  stepChart("depth", bin_ns, queues, queues.map(({ peaks }) => peaks));
}
if (data.batch_size) {
  const { bin_ns, engines } = data.batch_size;
  stepChart("batch-size", bin_ns, engines, engines.map(({ sizes }) => sizes));
}
