// The table of trials shows one page at a time, so that it stays quick with a thousand trials.
const PAGE_ROWS = 15;
const collator = new Intl.Collator("en", { numeric: true });
const view = { column: null, direction: 1, filter: "", page: 0 };
let table = { columns: [], trials: [] };

function readTrials() {
  const source = document.querySelector("#trial-data");
  if (!source) return;
  table = JSON.parse(source.textContent);
  showTable();
  showChosen();
}

// Numbers come before text, and empty cells last, in either direction.
function compareCells(a, b) {
  const kind = (text) => (text === "-" ? 2 : text !== "" && Number.isFinite(Number(text)) ? 0 : 1);
  if (kind(a) !== kind(b)) return kind(a) - kind(b);
  return view.direction * (kind(a) ? collator.compare(a, b) : a - b);
}

function listedTrials() {
  const words = view.filter.toLowerCase().split(/\s+/);
  const textOf = ({ cells, failure }) =>
    [...cells.map((cell, column) => `${table.columns[column]}=${cell}`), table.failures[failure]].join("\n").toLowerCase();
  const trials = table.trials.filter((trial) => !view.filter || words.every((word) => textOf(trial).includes(word)));
  if (view.column !== null) trials.sort((a, b) => compareCells(a.cells[view.column], b.cells[view.column]));
  return trials;
}

function showTable() {
  const root = document.querySelector("#table");
  const trials = listedTrials();
  const lastPage = Math.max(Math.ceil(trials.length / PAGE_ROWS) - 1, 0);
  view.page = Math.max(Math.min(view.page, lastPage), 0);
  const start = view.page * PAGE_ROWS;
  const shown = trials.slice(start, start + PAGE_ROWS);
  // Tab stops at one row, and the arrow keys reach the others.
  const tabStop = shown.find(({ id }) => id === chosen) ?? shown[0];
  const focused = document.activeElement;
  morphChildren(root.querySelector("thead"), [element("tr", {}, ...table.columns.map(heading))]);
  morphChildren(root.querySelector("tbody"), shown.map((trial) => row(trial, trial === tabStop)));
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
  root.querySelector("output").value = shown.length ? `${start + 1} to ${start + shown.length} of ${trials.length}` : "none";
  root.querySelector("[data-turn='-1']").ariaDisabled = view.page === 0;
  root.querySelector("[data-turn='1']").ariaDisabled = view.page === lastPage;
}

function heading(name, column) {
  const order = view.column !== column ? null : view.direction > 0 ? "ascending" : "descending";
  const button = element("button", { class: "plain" }, name);
  return element("th", { scope: "col", "aria-sort": order, "data-column": column }, button);
}

function row({ id, role, cells: [name, ...cells] }, isTabStop) {
  const button = element("button", { class: "link", tabindex: isTabStop ? 0 : -1 }, name);
  const attributes = { id: `row-${id}`, class: role, "data-trial": id, "aria-current": id === chosen };
  return element("tr", attributes, element("th", { scope: "row" }, button), ...cells.map((cell) => element("td", {}, cell)));
}

function turnTo(id) {
  const index = listedTrials().findIndex((trial) => trial.id === id);
  if (index >= 0) view.page = Math.floor(index / PAGE_ROWS);
  showTable();
}

addEventListener("click", ({ target }) => {
  const { column, turn } = target.closest("#table [data-column], #table [data-turn]")?.dataset ?? {};
  if (column) {
    const direction = view.column === Number(column) ? -view.direction : 1;
    Object.assign(view, { column: Number(column), direction, page: 0 });
  }
  if (turn) view.page += Number(turn);
  if (column || turn) showTable();
});

addEventListener("input", ({ target }) => {
  if (!target.matches("#table input")) return;
  Object.assign(view, { filter: target.value, page: 0 });
  showTable();
});
