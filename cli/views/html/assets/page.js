// What every other script uses: the data, the theme, and text.

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

// Children that are strings become text nodes, so a user's names are never parsed as markup.
function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function tinted(node, name) {
  node.style.setProperty("--colour", `var(--${name})`);
  return node;
}

// A long name breaks best between its model and its action.
const breakable = (text) => text.split(/(?<=\/)/).flatMap((part) => [part, element("wbr")]);

const swatch = (name) => tinted(element("span", { className: "swatch" }), name);

// Where each unit takes over, its name, and its size if that differs.
const UNITS = [[6e12, "h", 3.6e12], [1e12, "min", 6e10], [1e9, "s"], [1e6, "ms"], [1e3, "µs"], [0, "ns", 1]];

function unitOf(ns) {
  const [least, name, size = least] = UNITS.find(([least]) => Math.abs(ns) >= least);
  return [size, name];
}

// Three figures, as in the tables.
function duration(ns) {
  if (ns == null) return "–";
  const [size, name] = unitOf(ns / 0.9995);
  return `${size === 1 || ns / size >= 99.95 ? Math.round(ns / size) : (ns / size).toPrecision(3)} ${name}`;
}

// An instant, with just enough digits to tell it from one `step` later.
function instant(ns, step) {
  if (Math.abs(ns) < step / 2) return "0";
  const [size, name] = unitOf(Math.min(Math.max(Math.abs(ns), step), 1e9));
  return `${(ns / size).toFixed(Math.max(0, Math.ceil(Math.log10(size / step) - 1e-9)))} ${name}`;
}

const amount = (value) => (value == null ? "–" : value.toLocaleString("en", { maximumFractionDigits: 1 }));

const theme = {
  resolved: new Map(),
  painters: [],
  font: `11px ${getComputedStyle(document.body).fontFamily}`,

  // A canvas cannot read CSS variables.
  colour(name, alpha = 1) {
    if (!this.resolved.has(name)) {
      const probe = document.body.appendChild(element("span"));
      probe.style.color = `var(--${name})`;
      this.resolved.set(name, getComputedStyle(probe).color.match(/[\d.]+/g).slice(0, 3).join(" "));
      probe.remove();
    }
    return `rgb(${this.resolved.get(name)} / ${alpha})`;
  },

  repaint() {
    this.resolved.clear();
    this.painters.forEach((paint) => paint());
  },
};

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.addEventListener("change", () => theme.repaint());
byId("theme").addEventListener("click", () => {
  const root = document.documentElement.dataset;
  const dark = root.theme ? root.theme === "dark" : prefersDark.matches;
  root.theme = dark ? "light" : "dark";
  theme.repaint();
});
