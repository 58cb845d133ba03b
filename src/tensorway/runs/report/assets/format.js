// Elements and figures. The page's scripts are joined into one, and this comes first.
const data = JSON.parse(document.getElementById("data").textContent);
const labels = new Map(data.labels);
const byId = (id) => document.getElementById(id);

// Strings become text nodes, so nothing that a user recorded is ever read as markup.
function make(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value) element.setAttribute(name, value);
  }
  element.append(...children.filter((child) => child));
  return element;
}

const capital = (text) => text[0].toUpperCase() + text.slice(1);
const label = (metric) => (labels.has(metric) ? capital(labels.get(metric)) : metric);
const count = (number, one, many = `${one}s`) => `${number.toLocaleString("en")} ${number === 1 ? one : many}`;
const iso = (time) => new Date(1000 * time).toISOString().slice(0, 16).replace("T", " ");
const day = (time, year = "numeric") =>
  new Date(1000 * time).toLocaleDateString("en-GB", { day: "numeric", month: "short", year: year || undefined, timeZone: "UTC" });
const badge = (text, kind) => make("span", { class: `badge ${kind ?? "quiet"}` }, text);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

// A word and no sign, since a slowdown is a fall in one metric and a rise in another.
const moved = (size, verdict) => `${Math.abs(100 * size).toFixed(1)}% ${verdict ?? (size < 0 ? "lower" : "higher")}`;

function show(metric, value, digits = { minimumSignificantDigits: 4, maximumSignificantDigits: 4 }) {
  if (value === undefined) return "";
  const shown = metric === "mfu" ? 100 * value : value;
  const isTiny = shown !== 0 && Math.abs(shown) < 1e-3;
  const options = Math.abs(shown) >= 1000 ? { maximumFractionDigits: 0 } : { ...digits, notation: isTiny ? "scientific" : "standard" };
  return shown.toLocaleString("en", options).toLowerCase() + (metric === "mfu" ? "%" : metric === "step_time" || metric === "e2e_time" ? " s" : "");
}

function table(element, heads, rows) {
  element.replaceChildren(make("thead", {}, make("tr", {}, ...heads)), make("tbody", {}, ...rows));
  return element;
}
