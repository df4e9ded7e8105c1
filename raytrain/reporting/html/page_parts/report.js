"use strict";

const axis = { automargin: true, gridcolor: "#eceef2", zeroline: false, title: { standoff: 8 } };
const template = {
  layout: {
    font: { family: "system-ui, sans-serif", size: 12, color: "#39424f" },
    margin: { l: 10, r: 10, t: 10, b: 10 },
    xaxis: axis,
    yaxis: axis,
    showlegend: false,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    modebar: { orientation: "v" },
    hovermode: "closest",
    hoverlabel: { align: "left" },
  },
};
const config = { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]] };

// One chart at a time, so that the page can be read and scrolled meanwhile.
async function drawCharts() {
  for (const element of document.querySelectorAll(".chart")) {
    const { data, layout } = JSON.parse(element.nextElementSibling.textContent);
    await Plotly.newPlot(element, data, { ...layout, template }, config);
    await new Promise((resolve) => setTimeout(resolve));
  }
  document.body.classList.add("drawn");
}

const collator = new Intl.Collator("en", { numeric: true });

// Numbers come before text, and empty cells last, in either direction.
function compareCells(a, b, direction) {
  const kind = (cell) => ("order" in cell.dataset ? 0 : cell.textContent === "-" ? 2 : 1);
  if (kind(a) !== kind(b)) return kind(a) - kind(b);
  return direction * (kind(a) ? collator.compare(a.textContent, b.textContent) : a.dataset.order - b.dataset.order);
}

function sortBy(heading) {
  const direction = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = direction > 0 ? "ascending" : "descending";
  const body = heading.closest("table").tBodies[0];
  const column = heading.cellIndex;
  const rows = [...body.rows].sort((a, b) => compareCells(a.cells[column], b.cells[column], direction));
  body.replaceChildren();
  body.append(...rows);
}

for (const heading of document.querySelectorAll(".sortable th")) {
  heading.addEventListener("click", () => sortBy(heading));
}
drawCharts();
