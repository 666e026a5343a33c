"use strict";

const FIRST_ROWS = 20;
const MORE_ROWS = 1000; // that one click adds
const NAME_WIDTHS = [680, 560, 440, 360]; // pixels; a table takes the first with which it fits
const MAX_PARTS = 200; // of a name, which is more than its cell shows
const WHOLE_WORDS = ["nan", "inf", "error", "warning", "pass", "fail"]; // or `nan` would find `finance`

const isText = (kind) => ["name", "prose", "text"].includes(kind);
const significant = (x, digits) =>
  x && (Math.abs(x) >= 1e6 || Math.abs(x) < 1e-3) ? x.toExponential(digits - 2) : String(Number(x.toPrecision(digits)));
const count = new Intl.NumberFormat("en").format;
const FORMATS = {
  count,
  tally: count,
  number: (x) => significant(x, 4),
  percent: (x) => `${significant(100 * x, x >= 0.9995 && x < 1 ? 8 : 3)}%`,
  cosine: (x) => x.toFixed(6),
};

// Numbers that are not finite arrive as strings, and shapes and indices as arrays.
function shown(cell, kind) {
  if (cell === null) return "-";
  if (Array.isArray(cell)) return `[${cell.join(", ")}]`;
  if (typeof cell === "number") return FORMATS[kind](cell);
  return isText(kind) ? cell : cell.replace("Infinity", "Inf");
}

// NaN sorts above every number, `layers.2` before `layers.10`, and a shape by the count of its values.
function sortKey(cell, kind) {
  if (isText(kind)) return shown(cell, kind).replace(/\d+/g, (digits) => digits.padStart(20, "0"));
  if (Array.isArray(cell)) return cell.reduce((product, length) => product * length, 1);
  return Number.isNaN(Number(cell)) ? Infinity : Number(cell);
}

// What the filter searches in a row: its level, its words and shapes, and the headings of its tallies that are not 0.
function termsOf([level, ...cells], columns) {
  const terms = columns.map(({ name, kind, place }) => {
    const cell = cells[place];
    if (Array.isArray(cell)) return `[${cell}]`;
    if (kind === "tally") return cell ? name : "";
    return typeof cell === "string" ? cell : "";
  });
  return [level, ...terms].filter(Boolean).map((term) => term.toLowerCase());
}

function fitsGlob(term, pieces) {
  let from = 0;
  return pieces.every((piece, i) => {
    const at = i === pieces.length - 1 ? term.length - piece.length : term.indexOf(piece, from);
    const fits = at >= from && (i > 0 || at === 0) && term.startsWith(piece, at);
    from = at + piece.length;
    return fits;
  });
}

// A word is part of a term, a glob that fits a term or its end after a dot, or a shape: [8, 4], (8, 4) or 8x4.
function testOf(word) {
  const shape = /^\(?(\d+(?:[x\u00d7,]\d+)+|\d+(?=,\)))[,)]*$/.exec(word)?.[1].replace(/\D/g, ",");
  if (shape) return (term) => term === `[${shape}]` || (term[0] !== "[" && term.includes(word));
  if (WHOLE_WORDS.includes(word)) return (term) => term.replace("infinity", "inf").split(/[^a-z]/).includes(word);
  if (!word.includes("*")) return (term) => term.includes(word);
  const globs = [word, `*.${word}`].map((glob) => glob.split("*"));
  return (term) => globs.some((pieces) => fitsGlob(term, pieces));
}

const testsOf = (query) => query.toLowerCase().replace(/(\d,)\s+(?=\d)/g, "$1").split(/\s+/).filter(Boolean).map(testOf);

function element(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

const isBlank = (cell) => cell === null || cell === "";

class Table {
  constructor(section, headings, rows) {
    const isEmpty = (cell, kind) => isBlank(cell) || (kind === "tally" && cell === 0);
    this.columns = headings
      .map(([name, kind], place) => ({ name, kind, place }))
      .filter(({ kind, place }) => rows.some((row) => !isEmpty(row[place + 1], kind)));
    this.rows = this.sorted = rows;
    section.hidden = false;
    this.addBar(element(section, "div", { className: "bar" }));
    this.view = element(section, "div", { className: "view", tabIndex: 0 });
    this.table = element(this.view, "table");
    this.heading = element(element(this.table, "thead"), "tr");
    for (const column of this.columns) {
      const header = element(this.heading, "th", { className: `is-${column.kind}`, scope: "col" });
      element(header, "button", { textContent: column.name, onclick: () => this.sortBy(header, column) });
    }
    this.body = element(this.table, "tbody");
    this.more = element(section, "button", { className: "more", onclick: () => this.draw(MORE_ROWS) });
    this.refresh();
    addEventListener("pageshow", () => setTimeout(() => this.refreshIfChanged())); // after Back, the browser refills the bar
    addEventListener("resize", () => this.fit());
  }

  addBar(bar) {
    const [oninput, placeholder] = [() => this.refresh(), "Filter by word, glob or shape"];
    this.filter = element(bar, "input", { type: "search", placeholder, ariaLabel: "Filter", oninput });
    const label = element(bar, "label", { hidden: !this.rows.some(([level]) => level) });
    this.onlyProblems = element(label, "input", { type: "checkbox", oninput });
    label.append(" only problems");
    this.count = element(bar, "output");
    const onclick = () => this.order(this.rows);
    this.reset = element(bar, "button", { textContent: "Restore the order", hidden: true, onclick });
  }

  sortBy(header, { kind, place }) {
    const isRising = header.ariaSort ? header.ariaSort === "descending" : isText(kind);
    const keyed = this.rows.filter((row) => !isBlank(row[place + 1])).map((row) => [sortKey(row[place + 1], kind), row]);
    keyed.sort(([a], [b]) => ((a > b) - (a < b)) * (isRising ? 1 : -1));
    this.order([...keyed.map(([, row]) => row), ...this.rows.filter((row) => isBlank(row[place + 1]))]);
    header.ariaSort = isRising ? "ascending" : "descending";
  }

  order(rows) {
    for (const header of this.heading.children) header.ariaSort = null;
    this.sorted = rows;
    this.reset.hidden = rows === this.rows;
    this.refresh();
  }

  refreshIfChanged() {
    if (this.applied !== `${this.onlyProblems.checked} ${this.filter.value}`) this.refresh();
  }

  refresh() {
    this.applied = `${this.onlyProblems.checked} ${this.filter.value}`;
    const tests = testsOf(this.filter.value);
    const fits = (row) => tests.every((test) => (row.terms ??= termsOf(row, this.columns)).some(test));
    this.kept = this.sorted.filter((row) => (row[0] || !this.onlyProblems.checked) && fits(row));
    this.count.value = `${count(this.kept.length)} of ${count(this.rows.length)}`;
    this.body.replaceChildren();
    this.draw(FIRST_ROWS);
  }

  // Names give up their width to the numbers.
  fit() {
    const fits = NAME_WIDTHS.some((width) => {
      this.table.style.setProperty("--name-width", `${width}px`);
      return this.table.offsetWidth < this.view.parentElement.clientWidth;
    });
    this.view.classList.toggle("fits", fits);
  }

  // Adds rows. The table has no scroll bar of its own, which would trap the page's.
  draw(added) {
    const drawn = this.body.children.length;
    for (const [level, ...cells] of this.kept.slice(drawn, drawn + added)) {
      const line = element(this.body, "tr", { className: level });
      for (const { kind, place } of this.columns) {
        const [cell, textContent] = [cells[place], shown(cells[place], kind)];
        const title = typeof cell === "number" ? cell : textContent;
        const words = element(element(element(line, "td", { className: `is-${kind}`, title }), "div"), "bdo", { dir: "ltr" });
        const parts = kind === "name" ? textContent.split(/(?<=[./])/, MAX_PARTS) : [textContent]; // a line may end after each
        words.append(...parts.flatMap((part) => [document.createElement("wbr"), part]).slice(1));
      }
    }
    const rest = this.kept.length - this.body.children.length;
    Object.assign(this.more, { hidden: !rest, textContent: `Show ${count(Math.min(rest, MORE_ROWS))} more` });
    this.fit();
  }
}

for (const section of document.querySelectorAll("section.table")) {
  const [headings, ...rows] = JSON.parse(section.querySelector("script").textContent);
  if (rows.length) new Table(section, headings, rows);
}

// A touch screen has no hovering, so a tap shows what hovering would.
const tip = document.getElementById("tip");
document.addEventListener("click", ({ target }) => {
  if (target === tip) return;
  const drawn = target.closest("circle, rect, .flag")?.querySelector("title").textContent;
  tip.value = drawn ?? target.closest("[title]")?.title ?? "";
  tip.hidden = !tip.value;
});
document.addEventListener("keydown", ({ key }) => {
  if (key === "Escape") tip.hidden = true;
});
