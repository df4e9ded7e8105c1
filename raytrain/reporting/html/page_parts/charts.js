// Each `.chart` is drawn from the JSON in its figure, once it comes near the screen.
const dark = matchMedia("(prefers-color-scheme: dark)");
// Zooming is off on a touch screen, since a swipe has to scroll the page.
const touch = matchMedia("(pointer: coarse)");
const near = new Set();
const lastDrawn = new WeakMap();
let highlighted = null;
let drawing = Promise.resolve();

const colour = (name) => getComputedStyle(document.body).getPropertyValue(name);

const viewportObserver = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) isIntersecting ? near.add(target) : near.delete(target);
    drawVisible();
  },
  { rootMargin: "400px" },
);

function drawCharts() {
  markOverflow();
  for (const chart of document.querySelectorAll(".chart")) viewportObserver.observe(chart);
  drawVisible();
}

function highlight(trial) {
  highlighted = trial;
  drawVisible();
}

// Charts are drawn one at a time, so that the page can be read and scrolled meanwhile.
function drawVisible() {
  document.body.ariaBusy = true;
  const round = (drawing = drawing.then(async () => {
    for (const chart of near) {
      if (round !== drawing) return;
      await draw(chart).catch(console.error);
    }
    if (round === drawing) document.body.ariaBusy = false;
  }));
}

async function draw(chart) {
  if (!chart.isConnected) {
    near.delete(chart);
    return Plotly.purge(chart);
  }
  const source = chart.closest("figure").querySelector(":scope > script").textContent;
  const wanted = [source, highlighted, dark.matches, chart.clientWidth, chart.clientHeight];
  const before = lastDrawn.get(chart);
  if (before?.every((part, index) => part === wanted[index])) return;
  lastDrawn.set(chart, wanted);
  const { data, layout } = JSON.parse(source, (key, value) =>
    key.endsWith("color") && typeof value === "string" && value.startsWith("--") ? colour(value) : value,
  );
  // The page keeps the reader's zoom and hidden traces itself, since Plotly drops a zoom when the data's range moves.
  const { ranges = {}, visible = {} } = placeOf(chart, layout);
  for (const [axis, range] of Object.entries(ranges)) layout[axis] = { ...layout[axis], range: range ?? undefined, autorange: !range };
  for (const trace of data) trace.visible = visible[legendName(trace)] ?? trace.visible;
  const marks = data.flatMap(highlightTrace);
  if (marks.length) data.forEach((trace) => (trace.opacity = 0.45 * (trace.opacity ?? 1)));
  const size = { width: chart.clientWidth, height: chart.clientHeight };
  const reset = { name: "reset", title: "Reset the axes", icon: Plotly.Icons.home, click: () => zoom(chart, {}) };
  await Plotly.react(chart, [...data, ...marks], { ...layout, ...size, template: template() }, {
    displaylogo: false,
    doubleClick: false,
    showTips: false,
    displayModeBar: touch.matches ? false : "hover",
    modeBarButtons: [["toImage", reset]],
  });
  await labelLogAxes(chart);
  if (!before) follow(chart);
  await new Promise((resolve) => setTimeout(resolve));
}

const legendName = (trace) => trace.legendgroup ?? trace.name;

// A chart is known by its place and its axes, since its title counts trials.
function placeOf(chart, layout = chart.layout) {
  const section = chart.closest("aside, section");
  const where = section.dataset.shown ?? section.id;
  const name = [where, [...section.querySelectorAll(".chart")].indexOf(chart), layout.xaxis?.title?.text, layout.yaxis?.title?.text];
  return (place.charts[name.join("|")] ??= {});
}

// A range of null shows everything, and no range is the chart's own.
function zoom(chart, ranges) {
  placeOf(chart).ranges = ranges;
  savePlace();
  lastDrawn.set(chart, [null]);
  drawVisible();
}

function follow(chart) {
  chart.on("plotly_relayout", (change) => {
    const moved = ["xaxis", "yaxis"].filter((axis) => Object.keys(change).some((key) => key.startsWith(`${axis}.range`)));
    const ranges = Object.fromEntries(moved.map((axis) => [axis, [...chart.layout[axis].range]]));
    if (moved.length) zoom(chart, { ...placeOf(chart).ranges, ...ranges });
  });
  chart.on("plotly_doubleclick", () => {
    const isZoomed = Object.keys(placeOf(chart).ranges ?? {}).length;
    if (!touch.matches) zoom(chart, isZoomed ? {} : { xaxis: null, yaxis: null });
  });
  chart.on("plotly_restyle", ([, changed]) => {
    const visible = (placeOf(chart).visible ??= {});
    for (const trace of changed.map((index) => chart.data[index])) visible[legendName(trace)] = trace.visible;
    savePlace();
    lastDrawn.set(chart, [null]);
    drawVisible();
  });
  chart.addEventListener("click", (event) => {
    const trial = event.target.closest(".draglayer") && trialAt(chart, event.clientX, event.clientY);
    if (trial) document.dispatchEvent(new CustomEvent("choose", { detail: trial }));
  });
}

// The highlighted trial's points, which name it in `customdata`, are drawn again as a trace of their own.
function highlightTrace(trace) {
  if (!highlighted || !trace.customdata?.includes(highlighted)) return [];
  const own = (values) => values.filter((_, index) => trace.customdata[index] === highlighted);
  const color = colour("--chosen");
  const isLine = trace.mode.includes("lines") && own(trace.x).length > 1;
  return {
    name: highlighted,
    meta: "highlight",
    x: own(trace.x),
    y: own(trace.y),
    hovertext: own(trace.hovertext),
    hoverinfo: "text",
    showlegend: false,
    mode: isLine ? "lines+markers" : "markers",
    line: { color, width: 3 },
    marker: isLine ? { color, size: 7 } : { color, size: 17, symbol: "circle-open", line: { width: 3 } },
  };
}

function template() {
  const axis = { automargin: true, gridcolor: colour("--grid"), zeroline: false, title: { standoff: 8 } };
  return {
    layout: {
      font: { family: "system-ui, sans-serif", size: 12, color: colour("--text") },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      margin: { l: 10, r: 10, t: 10, b: 10 },
      xaxis: axis,
      yaxis: axis,
      dragmode: touch.matches ? false : "zoom",
      showlegend: false,
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
      modebar: { orientation: "v", bgcolor: "rgba(0,0,0,0)", color: colour("--faint"), activecolor: colour("--text") },
      hovermode: "closest",
      hoverlabel: { align: "left" },
    },
  };
}

dark.addEventListener("change", drawVisible);
addEventListener("resize", drawVisible);
