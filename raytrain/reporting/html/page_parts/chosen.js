// The chosen trial is marked in the table and the charts, and shown in a panel. The URL's hash names it.
let chosen = location.hash.slice(1) || null;

function choose(id) {
  chosen = id;
  history.replaceState(place, "", id ? `#${id}` : location.href.split("#")[0]);
  if (!table.trials.length) return;
  turnTo(id);
  showChosen();
}

function showChosen() {
  const panel = document.querySelector("#chosen");
  const trial = table.trials.find(({ id }) => id === chosen);
  const log = panel.querySelector(".log");
  const isAtEnd = !log || panel.dataset.shown !== chosen || log.scrollTop + log.clientHeight >= log.scrollHeight - 4;
  panel.hidden = !trial;
  panel.classList.toggle("tall", place.isTall);
  panel.dataset.shown = chosen;
  morphChildren(panel, trial ? [panelHeader(trial), panelBody(trial)] : []);
  if (isAtEnd) panel.querySelector(".log")?.scrollTo(0, 1e9);
  highlight(trial?.id ?? null);
  drawCharts();
}

function panelHeader({ cells: [name, status] }) {
  const buttons = [
    element("button", { "data-move": -1, "aria-label": "The trial above" }, "↑"),
    element("button", { "data-move": 1, "aria-label": "The trial below" }, "↓"),
    element("button", { "data-tall": "", "aria-pressed": place.isTall }, place.isTall ? "Smaller" : "Larger"),
    element("button", { "data-trial": "" }, "Close"),
  ];
  const title = element("h2", { "aria-live": "polite" }, `${name}: ${status}`);
  return element("header", { class: "controls" }, title, element("span", {}, ...buttons));
}

function panelBody(trial) {
  const facts = [...table.columns.map((name, column) => [name, trial.cells[column]]), ...trial.details];
  const pairs = facts.map(([name, value]) =>
    element("div", { class: value.length > 24 ? "wide" : null }, element("dt", {}, name), element("dd", {}, value)),
  );
  const failure = table.failures[trial.failure];
  const text = (title, content, kind) =>
    element("div", { id: `chosen-${kind}` }, element("h3", {}, title), element("pre", { class: kind, tabindex: 0 }, content));
  const row = element(
    "div",
    { class: "row" },
    failure ? text("Failure", failure, "failure") : null,
    ...trial.curves.map(figureOf),
    text(`Log: ${trial.is_log_cut ? "the end of " : ""}trials/${trial.id}/log.txt`, trial.log || "There is none.", "log"),
  );
  return element("div", {}, element("dl", {}, ...pairs.slice(2)), row);
}

function figureOf({ title, series }) {
  const data = series.map(([name, x, y, line]) => {
    return { name, x, y, line, marker: { size: 4 }, mode: "lines+markers", hovertemplate: "step %{x}: %{y:.4~g}" };
  });
  const values = series.flatMap(([, , y]) => y).filter((value) => value !== null);
  const isLog = Math.min(...values) > 0 && Math.max(...values) > 10 * Math.min(...values);
  const yaxis = { type: isLog ? "log" : "linear", tickformat: "~g", nticks: 5 };
  const layout = { xaxis: { title: { text: "step" } }, yaxis, showlegend: series.length > 1 };
  return element(
    "figure",
    {},
    element("h3", {}, title),
    element("div", {}, element("div", { class: "chart", "data-kept": "" })),
    element("script", { type: "application/json" }, JSON.stringify({ data, layout })),
  );
}

function move(from, rows) {
  const trials = listedTrials();
  const next = trials[trials.findIndex(({ id }) => id === from) + rows];
  if (next) choose(next.id);
}

function focusRow(id) {
  const button = document.querySelector(`#row-${CSS.escape(id)} button`);
  button?.focus({ preventScroll: true });
  return button;
}

addEventListener("hashchange", () => choose(location.hash.slice(1) || null));
document.addEventListener("choose", ({ detail }) => choose(detail));

addEventListener("click", ({ target }) => {
  const { trial, move: rows, tall } = target.closest("[data-trial], [data-move], [data-tall]")?.dataset ?? {};
  if (tall !== undefined) {
    place.isTall = !place.isTall;
    choose(chosen);
  }
  if (rows) move(chosen, Number(rows));
  if (trial === "") focusRow(chosen);
  if (trial !== undefined) choose(trial || null);
  if (trial && target.closest("#table")) focusRow(trial).scrollIntoView({ block: "nearest" });
});

addEventListener("keydown", (event) => {
  const rows = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  const row = event.target.closest("#table tbody tr");
  if (rows && row) {
    event.preventDefault();
    move(row.dataset.trial, rows);
    focusRow(chosen ?? row.dataset.trial)?.scrollIntoView({ block: "nearest" });
  } else if (event.key === "Escape" && chosen) {
    if (event.target.closest("#chosen")) focusRow(chosen);
    choose(null);
  }
});
