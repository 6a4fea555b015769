// Charts over time, in plain SVG.
import { box, count, dot, fill, h, percent, soft, svg, theirs } from "./dom.js";
import { CLOCK, DATE, DAY, HOUR, MINUTE, ZONE, format, span, when } from "./time.js";

const HEIGHT = 230;
const MARGIN = { top: 24, right: 12, bottom: 38, left: 48 };
const TICK_WIDTH = 84;
// This is generous for the labels' font, so that two labels never touch.
const LETTER_WIDTH = 7.5;
const STEPS = [
  ...[1, 2, 5, 10, 15, 30].map((minutes) => minutes * MINUTE),
  ...[1, 2, 3, 6, 12].map((hours) => hours * HOUR),
  ...[1, 2, 7, 14].map((days) => days * DAY),
];

// Returns the chart's element, and a function that draws on it. That function takes:
//   series  [{ name, colour, isDashed, points: [{ start, end, value, isFaint, isApart, remark }] }]
//   range   { from, to }
//   marks   [{ time, text }]
//   bars    whether to draw bars of counts, in the place of lines of shares
export function chart(description) {
  const plot = h("div", { class: "plot", role: "img", "aria-label": description });
  const tip = h("div", { class: "tip card", hidden: true });
  const legend = box("legend");
  let shown;
  let scale;

  function render() {
    if (!shown || !plot.clientWidth) return;
    scale = scaleFor(shown, plot.clientWidth);
    const draw = shown.bars ? barsOf : lineOf;
    const drawn = shown.series.map((series, n) => draw(series, scale, n, shown.series.length));
    const size = { width: plot.clientWidth, height: HEIGHT };
    fill(plot, svg("svg", size, valueAxis(scale, shown.bars), timeAxis(scale), drawn, marksOf(shown.marks, scale)));
    const names = shown.series.map(({ name, colour }) => soft(dot(colour), theirs(name)));
    fill(legend, names, h("span", { class: "soft zone" }, `Times are in ${ZONE}`));
  }

  plot.addEventListener("pointermove", ({ clientX }) => {
    const x = clientX - plot.getBoundingClientRect().left;
    const content = scale && tipAt(x, shown, scale);
    tip.hidden = !content;
    tip.classList.toggle("left", x > plot.clientWidth / 2);
    fill(tip, content);
  });
  plot.addEventListener("pointerleave", () => (tip.hidden = true));
  new ResizeObserver(render).observe(plot);

  function draw({ marks = [], ...rest }) {
    shown = { marks, ...rest };
    render();
  }
  return { element: box("chart", plot, tip, legend), draw };
}

function scaleFor({ series, range, bars }, width) {
  // A shorter range would have no whole minutes to label.
  const padding = Math.max(4 * MINUTE - (range.to - range.from), 0) / 2;
  const from = range.from - padding;
  const to = range.to + padding;
  const highest = Math.max(1, ...series.flatMap(({ points }) => points.map(({ value }) => value ?? 0)));
  const power = 10 ** Math.floor(Math.log10(Math.max(highest / 4, 1)));
  const step = bars ? [1, 2, 5, 10].map((digit) => digit * power).find((size) => 4 * size >= highest) : 0.25;
  const top = Math.ceil(highest / step) * step;
  const right = width - MARGIN.right;
  const bottom = HEIGHT - MARGIN.bottom;
  const x = (time) => MARGIN.left + (right - MARGIN.left) * Math.min(Math.max((time - from) / (to - from), 0), 1);
  const y = (value) => bottom - ((bottom - MARGIN.top) * value) / top;
  return { from, to, step, top, right, bottom, x, y };
}

function valueAxis({ step, top, right, y }, bars) {
  const values = Array.from({ length: Math.round(top / step) + 1 }, (_, n) => n * step);
  const label = (value) => (bars ? value.toLocaleString([], { notation: "compact" }) : percent(value));
  return values.map((value) => [
    svg("line", { class: "grid", x1: MARGIN.left, x2: right, y1: y(value), y2: y(value) }),
    svg("text", { x: MARGIN.left - 8, y: y(value) + 4, "text-anchor": "end" }, label(value)),
  ]);
}

function timeAxis({ from, to, right, bottom, x }) {
  const least = (to - from) / Math.max((right - MARGIN.left) / TICK_WIDTH, 2);
  const step = STEPS.find((size) => size >= least) ?? Math.ceil(least / (30 * DAY)) * 30 * DAY;
  const [upper, lower] = step < DAY ? [CLOCK, DATE] : [DATE, { year: "numeric" }];
  return ticks(from, to, step).map((time, n, all) => {
    const isNew = !n || format(time, lower) !== format(all[n - 1], lower);
    const at = { x: Math.min(x(time), right - 8), "text-anchor": "middle" };
    return [
      svg("line", { class: "grid", x1: x(time), x2: x(time), y1: bottom, y2: bottom + 4 }),
      svg("text", { ...at, class: "tick", y: bottom + 17 }, format(time, upper)),
      isNew && svg("text", { ...at, y: bottom + 32 }, format(time, lower)),
    ];
  });
}

// Steps are taken on the local calendar, so that ticks stay on round times when the clocks change.
function ticks(from, to, step) {
  const first = new Date(from);
  const isMonths = step >= 30 * DAY;
  const nth = (n) =>
    isMonths
      ? new Date(first.getFullYear(), first.getMonth() + (n * step) / (30 * DAY))
      : new Date(first.getFullYear(), first.getMonth(), first.getDate(), 0, (n * step) / MINUTE);
  const times = new Set();
  for (let n = 0; nth(n) <= to; n++) {
    if (nth(n) >= from) times.add(nth(n).getTime());
  }
  return [...times];
}

const middle = ({ start, end }) => (start + end) / 2;

function lineOf({ colour, isDashed, points }, { x, y }) {
  const place = (point) => [x(middle(point)).toFixed(1), y(point.value).toFixed(1)];
  const known = points.filter(({ value }) => value !== null);
  const marker = (point) => {
    const [cx, cy] = place(point);
    return svg("circle", { cx, cy, r: 2.5, fill: colour, class: point.isFaint && "faint" });
  };
  const joined = known.filter(({ isApart }) => !isApart);
  const line = svg("polyline", { points: joined.map(place).join(" "), "stroke-dasharray": isDashed && "5 4" });
  return svg("g", { class: "series", stroke: colour }, line, known.map(marker));
}

function barsOf({ colour, points }, { x, y }, order, seriesCount) {
  const bar = ({ start, end, value }) => {
    const room = x(end) - x(start);
    const width = (0.8 * room) / seriesCount;
    return svg("rect", { x: x(start) + 0.1 * room + order * width, width, y: y(value), height: y(0) - y(value) });
  };
  return svg("g", { class: "bars", fill: colour }, points.map(bar));
}

// Every mark has its line. The latest are labelled first, and a label that has no room is left out.
function marksOf(marks, { right, bottom, x }) {
  let free = right + MARGIN.right;
  return marks
    .toSorted((a, b) => b.time - a.time)
    .map(({ time, text }) => {
      const half = (text.length * LETTER_WIDTH) / 2;
      const centre = Math.min(x(time), right + MARGIN.right - half);
      const hasRoom = centre + half <= free;
      if (hasRoom) free = centre - half;
      const label = hasRoom && svg("text", { x: centre, y: MARGIN.top - 10, "text-anchor": "middle" }, text);
      const line = svg("line", { x1: x(time), x2: x(time), y1: MARGIN.top - 6, y2: bottom });
      return svg("g", { class: "mark" }, line, label);
    });
}

function tipAt(at, { series, marks, bars }, { x }) {
  const distance = (point) => Math.abs(x(middle(point)) - at);
  const [nearest] = series.flatMap(({ points }) => points).sort((a, b) => distance(a) - distance(b));
  if (!nearest) return null;
  const values = series.map(({ name, colour, points }) => {
    const value = points.find(({ start }) => start === nearest.start)?.value ?? null;
    const figure = h("b", null, bars ? count(value) : percent(value));
    return value !== null && h("div", null, dot(colour), theirs(name), " ", figure);
  });
  const near = marks.filter(({ time }) => Math.abs(x(time) - at) < 8);
  const alerts = near.map(({ time, text }) => box("bad", `Alert: ${text}, ${when(time)}`));
  return [box("soft", span(nearest.start, nearest.end)), box("soft", nearest.remark), values, alerts];
}
