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

function explainGeneration({ total, generation }) {
  const { iterations, tokens, first_token, longest_gap, gap_causes, causes } = generation;
  const divided = (title, shares, ns) => [
    element("h3", {}, title),
    element("ul", { className: "meters" }, ...shares.map(([text, own, share]) => meter(text, own ? "exec" : "queue", share * ns, ns))),
  ];
  const facts = [
    `Iterations: ${amount(iterations)}.`,
    tokens !== null && `Tokens: ${amount(tokens)}.`,
    first_token !== null && `The first came after ${duration(first_token)}.`,
  ];
  return [
    note(facts.filter(Boolean).join(" ")),
    ...divided("Where its time went", causes, total),
    ...(longest_gap ? divided(`Its longest gap between tokens, of ${duration(longest_gap)}`, gap_causes, longest_gap) : []),
  ];
}

function explain(task) {
  if (task.generation) return explainGeneration(task);
  if (!task.prefill) return explainWait(task);
  const [prefilling, ns] = task.prefill;
  const prefill = prefilling ? `${amount(prefilling)} in prefill, which took ${duration(ns)}` : "none in prefill";
  return [note(`An iteration of ${amount(task.batch)} ${task.batch === 1 ? "task" : "tasks"}: ${prefill}.`)];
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
  const facts = [task.batch > 1 && !task.prefill && `in a batch of ${task.batch}`, !["ok", "unknown"].includes(result) && result];
  const phases = PHASES.filter((phase) => task[phase] >= 0);
  byId("request").replaceChildren(
    element("h3", {}, swatch(task.colour), [`${task.name} took ${duration(task.total)}`, ...facts.filter(Boolean)].join(", ")),
    element("ul", { className: "key" }, ...phases.map((phase) => element("li", {}, swatch(phase), `${phase} ${duration(task[phase])}`))),
    ...explain(task),
    note(element("code", {}, `gputrace report PATH --trace-id ${task.trace}`)),
  );
}
