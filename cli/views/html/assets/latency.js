// The charts of the chosen subject's latency: over time, and as a histogram.

const latencyBinNs = () => data.span_ns / data.subjects[view.subject].max.length;
const overTime = ({ p50, p99, max }) => [max.map((_, bin) => (bin + 0.5) * latencyBinNs()), p50, p99, max];
const histogram = ({ edges, counts }) => [counts.map((_, bin) => Math.sqrt(edges[bin] * edges[bin + 1])), counts.map((count) => count || null)];

const dots = (colour, size) => ({ show: true, size, width: 0, fill: () => theme.colour(colour) });
const latencyChart = timeChart(
  "latency",
  { y: logarithmic },
  {
    axes: [timeAxis(), durationAxis(58)],
    series: [
      timeSeries(latencyBinNs, 0.5),
      line("p50", "exec", duration, { points: dots("exec", 3) }),
      line("p99", "queue", duration),
      line("max", "gpu_wait", duration, { paths: () => null, points: dots("gpu_wait", 4.5) }),
    ],
  },
  overTime(data.subjects[0]),
);

function binRange(_plot, ns, _series, bin) {
  return ns == null ? "–" : data.subjects[view.subject].edges.slice(bin, bin + 2).map(duration).join(" to ");
}

const distributionChart = chart(
  "distribution",
  {
    // On a linear scale the few tasks of the tail would not show.
    scales: { x: { time: false, ...logarithmic }, y: { distr: 3, range: (_plot, _low, high) => [0.6, Math.max(2, high * 1.3)] } },
    axes: [durationAxis(28), logAxis(44, compact)],
    series: [
      { label: "Latency", value: binRange },
      line("Count", "exec", amount, { width: 0, fill: () => theme.colour("exec"), paths: uPlot.paths.bars({ size: [0.85, 24] }) }),
    ],
  },
  histogram(data.subjects[0]),
);

function chartLatency() {
  const subject = data.subjects[view.subject];
  byId("latency-title").textContent = subject.name;
  latencyChart.setData(overTime(subject));
  distributionChart.setData(histogram(subject));
}

// The step of the latency chart that a click means: the highest within a few pixels, or else the nearest with a value.
function spikeAt(time) {
  const [times, , , max] = latencyChart.data;
  const pixels = (bin) => Math.abs(latencyChart.valToPos(times[bin], "x") - latencyChart.valToPos(time, "x"));
  const bins = [...max.keys()].filter((bin) => max[bin] !== null).sort((a, b) => pixels(a) - pixels(b));
  return bins.filter((bin) => pixels(bin) <= 6).sort((a, b) => max[b] - max[a])[0] ?? bins[0];
}

timeListeners.push((plot, time) => {
  const bin = plot === latencyChart ? spikeAt(time) : undefined;
  const length = bin === undefined ? data.span_ns / 40 : latencyBinNs();
  const middle = bin === undefined ? time : plot.data[0][bin];
  const isSpike = (span) =>
    (view.subject ? span.subject === view.subject : span.leads) &&
    Math.max(1, span.total) === plot.data[3][bin] &&
    Math.abs(Math.max(0, span.start) - middle) <= length / 2 + 1;
  const spike = bin !== undefined && [...spans.values()].find(isSpike);
  if (spike) visit(spike);
  else {
    select(null);
    view.show(middle - length / 2, middle + length / 2);
  }
  goToTimeline();
});
