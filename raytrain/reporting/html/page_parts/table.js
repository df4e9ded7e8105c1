// The table of trials shows one page at a time, so that it stays quick with a thousand trials.
const PAGE_ROWS = 15;
const collator = new Intl.Collator("en", { numeric: true });
const view = place.table;
let table = { columns: [], trials: [] };

function readTrials() {
  const source = document.querySelector("#trial-data");
  if (!source) return;
  table = JSON.parse(source.textContent);
  const input = document.querySelector("#table input");
  if (input.value !== view.filter) input.value = view.filter;
  // The table follows the row that has the focus, also to another page.
  turnTo(document.activeElement.closest("#table tbody tr")?.dataset.trial);
  showChosen();
}

// Numbers come before text, and empty cells last, in either direction. Scores compare only within a size.
function compareTrials(a, b) {
  const { column, direction } = view;
  const kind = ({ cells, numbers }) => (numbers[column] !== null ? 0 : cells[column] === "-" ? 2 : 1);
  const apart = (table.scores.includes(table.columns[column]) && a.size - b.size) || kind(a) - kind(b);
  if (apart) return apart;
  return direction * (kind(a) ? collator.compare(a.cells[column], b.cells[column]) : a.numbers[column] - b.numbers[column]);
}

function listedTrials() {
  const trials = filtered(table, view.filter);
  return table.columns[view.column] === undefined ? trials : trials.sort(compareTrials);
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
  const refocused = focused.isConnected ? focused : root.querySelector("tbody [tabindex='0']") ?? root.querySelector("input");
  if (focused !== document.activeElement) refocused.focus({ preventScroll: true });
  root.querySelector("output").value = shown.length ? `${start + 1} to ${start + shown.length} of ${trials.length}` : "none";
  root.querySelector("[data-turn='-1']").ariaDisabled = view.page === 0;
  root.querySelector("[data-turn='1']").ariaDisabled = view.page === lastPage;
  savePlace();
  markOverflow();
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
