// The list of slow or failed requests, and the panel that explains the selected one.

const MOST_LISTED = 500;
const MOST_INSIDE = 4;
const HAS_RANKS = Array.isArray(data.timeline.spans.columns.rank);
const WAIT_WORDS = { queue: data.timeline.is_profile ? "on the stream" : "on the executor", gpu_wait: "on the stream" };

const note = (...children) => element("p", { className: "muted" }, ...children);

const titleOf = ({ name, step_number, rank }) =>
  [name, step_number > 0 && `step ${amount(step_number)}`, rank >= 0 && HAS_RANKS && `on rank ${rank}`].filter(Boolean).join(" ");

function spanButton(span, onclick) {
  const ending = outcome(span);
  return element(
    "button",
    { type: "button", className: "span", onclick },
    swatch(span.colour),
    element("span", {}, ...breakable(titleOf(span)), ...(ending ? [" ", element("span", { className: "danger" }, ending)] : [])),
    element("span", { className: "muted" }, `at ${instant(span.start, data.span_ns / 1000)}`),
    element("span", {}, duration(span.total)),
  );
}

let listButtons = new Map();

function list(title, all, remark = "") {
  view.listed = all.slice(0, MOST_LISTED);
  listButtons = new Map(view.listed.map((span) => [span, spanButton(span, () => visit(span))]));
  byId("list-title").textContent = title;
  byId("slowest").replaceChildren(...[...listButtons.values()].map((button) => element("li", {}, button)));
  byId("list-note").textContent = `${all.length > MOST_LISTED ? `The first ${MOST_LISTED} of ${amount(all.length)}. ` : ""}${remark}`;
  markListed();
}

// Of the list's buttons only one is a tab stop; the arrow keys reach the rest.
function markListed() {
  const stop = listButtons.has(view.selected) ? view.selected : view.listed[0];
  for (const [span, button] of listButtons) {
    button.ariaPressed = span === view.selected;
    button.tabIndex = span === stop ? 0 : -1;
  }
}

function meter(text, colour, ns, waited) {
  const bar = tinted(element("span"), colour);
  bar.style.width = `${(100 * ns) / waited}%`;
  return element(
    "li",
    {},
    element("span", {}, ...breakable(text)),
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

const divided = (title, shares, ns) => [
  element("h3", {}, title),
  element("ul", { className: "meters" }, ...shares.map(([text, colour, share]) => meter(text, colour, share * ns, ns || 1))),
];

function explainGeneration(span) {
  const { iterations, tokens, first_token, longest_gap, gap_causes } = span.generation;
  const facts = [
    `Iterations: ${amount(iterations)}.`,
    tokens !== null && `Tokens: ${amount(tokens)}.`,
    first_token !== null && `The first came after ${duration(first_token)}.`,
  ];
  return [
    note(facts.filter(Boolean).join(" ")),
    ...divided("Where its time went", causes[span.row], span.total),
    ...(longest_gap ? divided(`Its longest gap between tokens, of ${duration(longest_gap)}`, gap_causes, longest_gap) : []),
  ];
}

function explain(span) {
  if (span.generation) return explainGeneration(span);
  if (span.prefill) {
    const [prefilling, ns] = span.prefill;
    const prefill = prefilling ? `${amount(prefilling)} in prefill, which took ${duration(ns)}` : "none in prefill";
    return [note(`An iteration of ${amount(span.batch)} ${span.batch === 1 ? "task" : "tasks"}: ${prefill}.`)];
  }
  const divisions = causes[span.row] ? divided("Where its time went", causes[span.row], span.total) : [];
  if (span.isUnit) return divisions.length ? divisions : [note("This file has the causes of the slowest only. The command below shows any.")];
  return span.kind !== "task" || (divisions.length && !(span.queue > 0)) ? divisions : [...divisions, ...explainWait(span)];
}

// The unit around a span, and the longest spans inside it.
function relatives({ unit, inside }) {
  const links = (title, all) => (all.length ? [element("h3", {}, title), element("ul", {}, ...all.map(link))] : []);
  const link = (span) => element("li", {}, spanButton(span, () => (select(span), frame.focus({ preventScroll: true }))));
  const longest = inside.toSorted((a, b) => b.total - a.total).slice(0, MOST_INSIDE);
  return [...links(`In this ${unit?.kind}`, unit ? [unit] : []), ...links(inside.length > MOST_INSIDE ? "The longest inside it" : "Inside it", longest)];
}

function describe(span) {
  markListed();
  if (!span) return byId("request").replaceChildren(note("Select a bar, or a row of the list, to see where its time went."));
  const phases = span.isUnit ? [] : PHASES.filter((phase) => span[phase] >= 0);
  const batch = span.batch > 1 && !span.prefill ? `, in a batch of ${span.batch}` : "";
  const ending = outcome(span);
  byId("request").replaceChildren(
    element(
      "header",
      {},
      element("h3", {}, swatch(span.colour), element("span", {}, ...breakable(`${titleOf(span)} took ${duration(span.total)}${batch}`))),
      element("button", { type: "button", onclick: () => select(null) }, "Clear"),
    ),
    ...(ending ? [element("p", { className: "danger" }, `${ending[0].toUpperCase()}${ending.slice(1)}.`)] : []),
    element("ul", { className: "key", hidden: !phases.length }, ...phases.map((phase) => element("li", {}, swatch(phase), `${phase} ${duration(span[phase])}`))),
    ...explain(span),
    ...relatives(span),
    note(element("code", {}, `gputrace report PATH --trace-id ${span.by_span ? span.id : span.trace}`)),
  );
}
