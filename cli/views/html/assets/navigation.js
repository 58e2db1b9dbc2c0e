// The picker, the search for a trace id, and the page's address, which holds what is in view so that it can be sent.

const ADDRESS_DELAY_MS = 150; // browsers limit how often the address may change
const [picker, search, onlyFailed] = ["subject", "search", "only-failed"].map(byId);

function listSubject() {
  if (!onlyFailed.checked) return list(`Slowest ${data.subjects[view.subject].noun}`, slowestOf(view.subject));
  const all = data.timeline.failures_in_all;
  const remark = failed.length < all ? `This file has ${amount(failed.length)} of the ${amount(all)} recorded failures.` : "";
  list("Failures, earliest first", failedOfSubject(), failedOfSubject().length ? remark : remark || "There are no failures among these.");
}

function narrow(subject, toFailures) {
  [view.subject, picker.value, onlyFailed.checked] = [subject, subject, toFailures];
  search.value = byId("found").textContent = "";
  narrowTables(subject);
  chartLatency();
  listSubject();
  repaint();
}

for (const control of [picker, onlyFailed]) {
  control.addEventListener("change", () => {
    narrow(Number(picker.value), onlyFailed.checked);
    if (!view.listed.length) select(null);
    else if (!view.listed.includes(view.selected)) visit(view.listed[0]);
  });
}

for (const button of document.querySelectorAll("button[data-row]")) {
  button.addEventListener("click", () => {
    const span = spans.get(Number(button.dataset.row));
    narrow(view.isOfSubject(span) ? view.subject : 0, button.dataset.list === "failed");
    visit(span);
    goToTimeline();
  });
}

// The spans of a trace, longest first, given what `--trace-id` takes. It says beside the box why there are none.
function find(typed) {
  const text = typed.trim().toLowerCase().replace(/^0x/, "");
  const digits = text.match(/^\w{2}-(\w{32})-\w{16}-\w{2}$/)?.[1] ?? text.replaceAll("-", "");
  const isId = /^[0-9a-f]{1,32}$/.test(digits);
  const found = isId ? [...spans.values()].filter(({ trace, id }) => trace.startsWith(digits) || id === digits) : [];
  const traces = new Set(found.map(({ trace }) => trace)).size;
  let status = traces > 1 ? `${amount(traces)} trace ids begin so.` : "";
  if (!isId) status = "A trace id has up to 32 hexadecimal digits.";
  else if (!traces && digits.length >= 8 && byId("open")?.textContent.includes(digits)) status = "That trace was still open: see the top of the page.";
  else if (!traces && whole) status = `This file holds only part of the recording. Try: gputrace report PATH --trace-id ${digits}`;
  else if (!traces) status = `The report has no such trace.${data.timeline.sampled ? " It may have been sampled out." : ""}`;
  byId("found").textContent = status;
  return [found.sort((a, b) => b.total - a.total || b.isUnit - a.isUnit), traces];
}

function showSearch(leave) {
  if (!search.value.trim()) return narrow(view.subject, onlyFailed.checked);
  const [found, traces] = find(search.value);
  if (!traces) return listSubject();
  list("Found", found);
  if (traces === 1 || leave) {
    visit(found[0]);
    if (leave) goToTimeline();
    else if (getComputedStyle(byId("toolbar")).position === "sticky") byId("timeline").scrollIntoView();
  }
}

search.addEventListener("input", () => showSearch(false));
search.addEventListener("keydown", ({ key }) => key === "Enter" && showSearch(true));

function address() {
  const parts = { filter: view.subject && data.subjects[view.subject].name, list: onlyFailed.checked && "failed" };
  Object.assign(parts, { trace: view.selected?.trace, span: view.selected?.id, from: view.from.toFixed(), to: view.to.toFixed() });
  return `#${new URLSearchParams(Object.entries(parts).filter(([, value]) => value))}`;
}

let shownAddress; // so that the address stays as it was given until the view changes

function followAddress() {
  const parts = new URLSearchParams(location.hash.slice(1));
  narrow(Math.max(0, data.subjects.findLastIndex(({ name }) => name === parts.get("filter"))), parts.get("list") === "failed" && failed.length > 0);
  const found = parts.has("trace") ? find(parts.get("trace"))[0] : [];
  const [from, to] = ["from", "to"].map((edge) => parseFloat(parts.get(edge)));
  const hasView = Number.isFinite(to - from) && from < to;
  const usual = hasView || parts.has("trace") ? null : parts.size ? view.listed[0] : spans.get(data.timeline.opening);
  const span = found.find(({ id }) => id === parts.get("span")) ?? found[0] ?? usual;
  if (span) visit(span);
  else select(null);
  if (hasView) view.show(from, to);
  if (parts.has("trace") && !found.length) search.value = parts.get("trace");
  if (found.length || hasView) goToTimeline();
  shownAddress = address();
}

followAddress();
if (location.protocol !== "about:") { // a notebook's frame has no address
  let pending;
  addEventListener("hashchange", followAddress);
  viewListeners.push(() => {
    clearTimeout(pending);
    pending = setTimeout(() => address() !== shownAddress && history.replaceState(null, "", (shownAddress = address())), ADDRESS_DELAY_MS);
  });
}
