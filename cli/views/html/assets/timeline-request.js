// The list of slow requests, and the panel that explains the selected one.

const WAIT_WORDS = { queue: "on the executor", gpu_wait: "on the stream" };

const note = (...children) => element("p", { className: "muted" }, ...children);

const slowButtons = new Map(
  slowest.map((task) => {
    const button = element(
      "button",
      { type: "button", tabIndex: -1 },
      swatch(task.colour),
      element("span", { className: "two-lines" }, task.name),
      element("span", { className: "muted" }, `at ${instant(task.start, data.span_ns / 1000)}`),
      element("span", {}, duration(task.total)),
    );
    byId("slowest").append(element("li", {}, button));
    return [task, button];
  }),
);

function meter(text, colour, ns, waited) {
  const bar = tinted(element("span"), colour);
  bar.style.width = `${(100 * ns) / waited}%`;
  return element(
    "li",
    {},
    element("span", { className: "two-lines", title: text }, text),
    element("div", { className: "stack" }, bar),
    element("b", {}, ns < waited / 200 ? "<1%" : `${Math.round((100 * ns) / waited)}%`),
    element("span", { className: "muted" }, duration(ns)),
  );
}

function explainWait(task) {
  const waited = Math.max(0, task.queue) + Math.max(0, task.gpu_wait);
  if (!waited) return [note("No wait was recorded.")];
  const wait = waits[task.row];
  if (!wait) return [note(`It waited ${duration(waited)}. This file has the blockers of the longest waits only; --trace-id shows any.`)];
  const meters = wait.causes.map(([label, phase, ns, execs]) => {
    const [name, colour] = labels[label];
    return meter(`${name} ${WAIT_WORDS[phase]}${execs > 1 ? `, ${amount(execs)} execs` : ""}`, colour, ns, waited);
  });
  const others = wait.causes.reduce((ns, cause) => ns - cause[2], wait.explained_ns);
  const unknown = data.timeline.sampled ? "idle, untraced or sampled out" : "idle or untraced";
  for (const [text, ns] of [["other traced work", others], [unknown, waited - wait.explained_ns]]) {
    if (ns >= waited / 100) meters.push(meter(text, "prepare", ns, waited));
  }
  const lit = Object.values(wait.lit).flat().length;
  return [
    element("h3", {}, `What it waited ${duration(waited)} behind`),
    element("ul", { className: "meters" }, ...meters),
    ...(lit < wait.blockers ? [note(`The timeline lights ${amount(lit)} of these ${amount(wait.blockers)} execs.`)] : []),
  ];
}

function describe(task) {
  // Of the list's buttons only one is a tab stop; the arrow keys reach the rest.
  const stop = slowButtons.has(task) ? task : slowest[0];
  for (const [listed, button] of slowButtons) {
    button.ariaPressed = listed === task;
    button.tabIndex = listed === stop ? 0 : -1;
  }
  if (!task) return byId("request").replaceChildren(note("Select a task to see what it waited behind."));
  const result = data.timeline.results[task.result];
  const facts = [task.batch > 1 && `in a batch of ${task.batch}`, !["ok", "unknown"].includes(result) && result];
  const phases = PHASES.filter((phase) => task[phase] >= 0);
  byId("request").replaceChildren(
    element("h3", {}, swatch(task.colour), [`${task.name} took ${duration(task.total)}`, ...facts.filter(Boolean)].join(", ")),
    element("ul", { className: "key" }, ...phases.map((phase) => element("li", {}, swatch(phase), `${phase} ${duration(task[phase])}`))),
    ...explainWait(task),
    note(element("code", {}, `gputrace report PATH --trace-id ${task.trace}`)),
  );
}
