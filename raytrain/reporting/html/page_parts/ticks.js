// Plotly labels a log axis either at whole decades, which a result may lie far from, or at every digit.
const TICK_DIGITS = [[1, 1.5, 2, 3, 4, 5, 7], [1, 2, 3, 5, 7], [1, 2, 5], [1, 3], [1]];
const TICK_GAP_PIXELS = { xaxis: 48, yaxis: 20 };

// The range is in decades. The result is null where Plotly's own ticks are fine: far in or far out.
function logTicks([low, high], pixels, gap) {
  if (high - low < 0.7 || pixels / (high - low) < gap) return null;
  const powers = Array.from({ length: Math.ceil(high) - Math.floor(low) + 1 }, (_, n) => Math.floor(low) + n);
  const narrowest = (digits) => Math.min(...digits.map((digit, n) => Math.log10((digits[n + 1] ?? 10) / digit)));
  const digits = TICK_DIGITS.find((each) => (narrowest(each) * pixels) / (high - low) >= gap);
  return powers.flatMap((power) => digits.map((digit) => Number(`${digit}e${power}`)));
}

async function labelLogAxes(chart) {
  const { width, height } = chart.querySelector(".nsewdrag")?.getBoundingClientRect() ?? {};
  for (const [axis, pixels] of [["xaxis", width], ["yaxis", height]]) {
    const { type, range } = chart.layout[axis] ?? {};
    const ticks = type === "log" && range && pixels && logTicks(range, pixels, TICK_GAP_PIXELS[axis]);
    if (ticks) await Plotly.relayout(chart, { [`${axis}.tickvals`]: ticks });
  }
}
