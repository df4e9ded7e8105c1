// Plotly reports a click only on a point. Here a line counts too, if both of its ends name the same trial.
const POINT_PIXELS = 12;
const LINE_PIXELS = 8;

function trialAt(chart, x, y) {
  const area = chart.querySelector(".nsewdrag").getBoundingClientRect();
  const along = ({ type, range: [low, high] }, value) => ((type === "log" ? Math.log10(value) : value) - low) / (high - low);
  const [points, lines] = [[], []];
  for (const trace of chart.data.filter(({ customdata, visible }) => customdata && (visible ?? true) === true)) {
    // Each point is measured from the click.
    const places = trace.x.map((across, n) =>
      across === null || trace.y[n] === null
        ? null
        : [area.left + area.width * along(chart.layout.xaxis, across) - x, area.bottom - area.height * along(chart.layout.yaxis, trace.y[n]) - y],
    );
    trace.customdata.forEach((trial, n) => {
      if (!trial || !places[n]) return;
      points.push([Math.hypot(...places[n]), trial]);
      const isJoined = trace.mode.includes("lines") && places[n + 1] && trace.customdata[n + 1] === trial;
      if (isJoined) lines.push([distanceToLine(places[n], places[n + 1]), trial]);
    });
  }
  // Of equals the last wins, which is drawn on top.
  const nearest = (found, most) => found.reduce((best, each) => (each[0] <= best[0] ? each : best), [most, null])[1];
  return nearest(points, POINT_PIXELS) ?? nearest(lines, LINE_PIXELS);
}

function distanceToLine([x, y], [endX, endY]) {
  const [dx, dy] = [endX - x, endY - y];
  const share = Math.min(Math.max(-(x * dx + y * dy) / (dx * dx + dy * dy || 1), 0), 1);
  return Math.hypot(x + share * dx, y + share * dy);
}
