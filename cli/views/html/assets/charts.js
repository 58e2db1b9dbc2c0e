// Latency, queue depth and batch size, drawn by uPlot.

const CHART_HEIGHT = 210;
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

const timeSeries = (step) => ({ label: "At", value: (_plot, ns) => (ns == null ? "–" : instant(ns, step)) });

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

function chart(id, options, columns) {
  const frame = byId(id);
  const size = () => ({ width: frame.clientWidth, height: CHART_HEIGHT });
  const markers = { width: 0, fill: (plot, at) => plot.series[at].colour && `var(--${plot.series[at].colour})` };
  const plot = new uPlot({ ...size(), cursor: { y: false }, legend: { markers }, ...options }, columns, frame);
  new ResizeObserver(() => plot.setSize(size())).observe(frame);
  theme.painters.push(() => plot.redraw(false));
  return plot;
}

function latencyCharts({ bin_ns, middles, choices }) {
  const times = choices[0].max.map((_, bin) => (bin + 0.5) * bin_ns);
  const dots = (colour) => ({ show: true, size: 4, width: 0, fill: () => theme.colour(colour) });
  const percentile = (label, colour) => line(label, colour, duration, times.length < 30 ? { points: dots(colour) } : {});
  const overTime = ({ p50, p99, max }) => [times, p50, p99, max];
  const course = chart(
    "latency",
    {
      scales: { x: { time: false }, y: logarithmic },
      axes: [timeAxis(), durationAxis(58)],
      series: [
        timeSeries(bin_ns),
        percentile("p50", "exec"),
        percentile("p99", "queue"),
        line("max", "gpu_wait", duration, { paths: () => null, points: dots("gpu_wait") }),
      ],
    },
    overTime(choices[0]),
  );
  const bars = { width: 0, fill: () => theme.colour("exec"), paths: uPlot.paths.bars({ size: [0.85, 24] }) };
  // On a linear scale the few tasks of the tail would not show.
  const fromOne = { distr: 3, range: (_plot, _low, high) => [0.6, Math.max(2, high * 1.3)] };
  const histogram = ({ counts }) => [middles, counts.map((count) => count || null)];
  const spread = chart(
    "distribution",
    {
      scales: { x: { time: false, ...logarithmic }, y: fromOne },
      axes: [durationAxis(28), logAxis(44, compact)],
      series: [{ label: "Latency", value: (_plot, ns) => duration(ns) }, line("Tasks", "exec", amount, bars)],
    },
    histogram(choices[0]),
  );
  byId("latency-of")?.addEventListener("change", ({ target }) => {
    const choice = choices[target.selectedIndex];
    course.setData(overTime(choice));
    spread.setData(histogram(choice));
  });
}

// Each of `series` has a name and a colour, and a column with a value for each step of time.
function stepChart(id, bin_ns, series, columns) {
  const closed = columns.map((column) => [...column, column.at(-1)]); // or the last step would have no width
  const times = closed[0].map((_, bin) => bin * bin_ns);
  const area = ({ name, colour }) => {
    const fill = () => theme.colour(colour, 0.14);
    return line(name, colour, amount, { fill, width: 1.25, paths: uPlot.paths.stepped({ align: 1, alignGaps: 1 }) });
  };
  chart(
    id,
    { scales: { x: { time: false }, y: fromZero }, axes: [timeAxis(), countAxis()], series: [timeSeries(bin_ns), ...series.map(area)] },
    [times, ...closed],
  );
}

if (data.latency) latencyCharts(data.latency);
if (data.depth) {
  const { bin_ns, queues } = data.depth;
  stepChart("depth", bin_ns, queues, queues.map(({ peaks }) => peaks));
}
if (data.batch_size) {
  const { bin_ns, engines } = data.batch_size;
  stepChart("batch-size", bin_ns, engines, engines.map(({ sizes }) => sizes));
}
