// Line charts over time, drawn by Plotly.
import { h } from "./dom.js";

// Plotly reads some tags, links among them, in every label.
export const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;").replaceAll("%{", "%&#123;");

const local = (time) => new Date(time - new Date(time).getTimezoneOffset() * 60000).toISOString().slice(0, -1);

export const chartBox = (description) => h("div", { class: "chart", role: "img", "aria-label": description });

// Each line is { name, colour, points: [[time, value]] }, and each mark { time, text }.
export function draw(box, lines, { marks = [], shares = false } = {}) {
  box.hidden = !lines.some((line) => line.points.length);
  const signature = JSON.stringify([lines, marks]);
  if (box.hidden || box.signature === signature) return;
  box.signature = signature;
  const color = getComputedStyle(box).color;
  const axis = { gridcolor: "#8884", zerolinecolor: "#8884", fixedrange: true, automargin: true };
  const traces = lines.map(({ name, colour, points }) => ({
    name: plain(name.length > 40 ? `${name.slice(0, 39)}…` : name),
    x: points.map(([time]) => local(time)),
    y: points.map(([, value]) => value),
    mode: points.length > 45 ? "lines" : "lines+markers",
    line: { color: colour, width: 2 },
    marker: { size: 5 },
  }));
  const at = marks.map(({ time, text }) => ({ x: local(time), text: plain(text) }));
  const layout = {
    margin: { t: 24, r: 16, b: 8, l: 8 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { color, family: "system-ui, sans-serif" },
    hovermode: "x unified",
    hoverlabel: { bgcolor: getComputedStyle(box.closest(".card")).backgroundColor },
    showlegend: true,
    legend: { orientation: "h", yref: "container", y: 0, yanchor: "bottom" },
    xaxis: { ...axis, type: "date", showgrid: false },
    yaxis: { ...axis, rangemode: "tozero", ...(shares && { range: [0, 1.03], tickformat: ".0%" }) },
    shapes: at.map(({ x }) => ({ type: "line", x0: x, x1: x, y0: 0, y1: 1, yref: "paper", line: { color: "#d1584a", dash: "dot" } })),
    annotations: at.map(({ x, text }, n) => ({ x, text, y: 1, yref: "paper", yanchor: n % 2 ? "top" : "bottom", showarrow: false, font: { color: "#d1584a" } })),
    uirevision: 1,
  };
  Plotly.react(box, traces, layout, { displayModeBar: false, responsive: true });
}
