// Sort a table by any column of names or figures.

const byName = new Intl.Collator("en", { numeric: true }).compare;

function sortTable(table, header) {
  const [body, at] = [table.tBodies[0], header.cellIndex];
  const isFigure = [...body.rows].some((row) => "value" in row.cells[at].dataset);
  // Figures start with the largest, and names with the first.
  const descending = header.ariaSort ? header.ariaSort === "ascending" : isFigure && at > 0;
  const key = ({ cells }) => (isFigure ? Number(cells[at].dataset.value) : cells[at].textContent.trim());
  const compare = isFigure ? (a, b) => a - b : byName;
  const keyed = [...body.rows].map((row) => [key(row), row]);
  // What was not measured stays last.
  keyed.sort(([a], [b]) => Number.isNaN(a) - Number.isNaN(b) || (descending ? compare(b, a) : compare(a, b)) || 0);
  body.append(...keyed.map(([, row]) => row));
  for (const other of table.tHead.rows[0].cells) other.ariaSort = null;
  header.ariaSort = descending ? "descending" : "ascending";
}

for (const table of document.querySelectorAll(".scroll table")) {
  const headers = [...table.tHead.rows[0].cells];
  // A narrow window shows each figure under its own title.
  for (const cell of table.querySelectorAll("td")) cell.dataset.title = headers[cell.cellIndex].textContent;
  for (const header of headers.filter((each) => !each.matches(".causes, .wide, .action"))) {
    header.replaceChildren(element("button", { type: "button", onclick: () => sortTable(table, header) }, header.textContent));
  }
}

// Leave in view only the rows of one subject, and the sections that have some. Subject 0 is everything.
function narrowTables(subject) {
  for (const row of document.querySelectorAll("[data-of]")) {
    row.hidden = subject > 0 && !row.dataset.of.split(" ").includes(String(subject));
  }
  for (const section of document.querySelectorAll("section:has([data-of])")) {
    section.hidden = !section.querySelector("[data-of]:not([hidden])");
  }
}
