"use strict";

const ROW_HEIGHT = 26; // as in the style sheet
const ROWS_IN_VIEW = 20;

const isText = (kind) => kind === "name" || kind === "text";
const significant = (x, digits) =>
  x && (Math.abs(x) >= 1e6 || Math.abs(x) < 1e-4) ? x.toExponential(digits - 1) : String(Number(x.toPrecision(digits)));
const FORMATS = {
  count: (x) => x.toLocaleString("en"),
  number: (x) => significant(x, 4),
  percent: (x) => `${significant(100 * x, x >= 0.9995 && x < 1 ? 8 : 3)}%`,
  cosine: (x) => x.toFixed(6),
};

// Numbers that are not finite arrive as strings, and shapes as arrays.
function shown(cell, kind) {
  if (cell === null) return "-";
  if (Array.isArray(cell)) return `[${cell.join(", ")}]`;
  return typeof cell === "number" ? FORMATS[kind](cell) : cell;
}

// NaN sorts above every number, and `layers.2` before `layers.10`.
function sortKey(cell, kind) {
  if (isText(kind)) return shown(cell, kind).replace(/\d+/g, (digits) => digits.padStart(20, "0"));
  return cell === null ? -Infinity : cell === "NaN" ? Infinity : Number(cell);
}

function element(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function showTable(section) {
  const [columns, ...rows] = JSON.parse(section.querySelector("script").textContent);
  if (!rows.length) return;
  section.hidden = false;
  const bar = element(section, "div", { className: "bar" });
  const filter = element(bar, "input", { type: "search", placeholder: "Filter", ariaLabel: "Filter" });
  const count = element(bar, "output");
  const view = element(section, "div", { className: "view", tabIndex: 0 });
  const table = element(view, "table");
  const heading = element(element(table, "thead"), "tr");
  const body = element(table, "tbody");
  const spacer = element(view, "div");
  let sorted = rows;
  let kept = rows;

  // The table stays in place, and the spacer below it gives the scroll bar its length.
  function draw() {
    const first = Math.max(0, Math.min(Math.round(view.scrollTop / ROW_HEIGHT), kept.length - ROWS_IN_VIEW));
    body.replaceChildren();
    for (const [isBad, ...cells] of kept.slice(first, first + ROWS_IN_VIEW)) {
      const line = element(body, "tr", { className: isBad ? "bad" : "" });
      columns.forEach(([, kind], i) => {
        const textContent = shown(cells[i], kind);
        element(line, "td", { className: `is-${kind}`, textContent, title: isText(kind) ? textContent : cells[i] ?? "" });
      });
    }
  }

  function refresh() {
    const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
    const textOf = (row) => (row.text ??= row.filter((cell) => typeof cell === "string").join(" ").toLowerCase());
    kept = sorted.filter((row) => words.every((word) => textOf(row).includes(word)));
    count.value = `${FORMATS.count(kept.length)} of ${FORMATS.count(rows.length)}`;
    spacer.style.height = `${Math.max(kept.length - ROWS_IN_VIEW, 0) * ROW_HEIGHT}px`;
    view.scrollTop = 0;
    draw();
  }

  function sortBy(header, i, kind) {
    const isRising = header.ariaSort ? header.ariaSort === "descending" : isText(kind);
    for (const other of heading.children) other.ariaSort = null;
    header.ariaSort = isRising ? "ascending" : "descending";
    const keyed = rows.map((row) => [sortKey(row[i + 1], kind), row]);
    keyed.sort(([a], [b]) => ((a > b) - (a < b)) * (isRising ? 1 : -1));
    sorted = keyed.map(([, row]) => row);
    refresh();
  }

  columns.forEach(([name, kind], i) => {
    const header = element(heading, "th", { className: `is-${kind}`, scope: "col" });
    element(header, "button", { textContent: name, onclick: () => sortBy(header, i, kind) });
  });
  filter.oninput = refresh;
  view.onscroll = draw;
  refresh();
  view.style.height = `${table.offsetHeight + view.offsetHeight - view.clientHeight}px`;
}

document.querySelectorAll("section.table").forEach(showTable);
