import { get } from "./api.js";
import { card, code, count, empty, figure, fill, h, percent, signed, table, tag, tile } from "./dom.js";
import { inWords } from "./features.js";

const SERVING = { cautious: "until what it learns beats the engine", learned: "they beat the engine's order", engine: "what it has learned does worse" };
const TONES = { "a gain": "good", harm: "bad" };

export function rankerPage(main) {
  const [tiles, left, right] = ["wide tiles", "stack", "stack"].map((names) => h("div", { class: names }));
  main.append(h("h1", { class: "wide" }, "Re-ranking against the engine"), tiles, left, right);

  return async () => {
    const report = await get("v1/ranker");
    const serving = report.serving === "engine" ? "engine's order" : `${report.serving} weights`;
    fill(tiles, tile("Mode", report.mode, "set by goalstream ranker"), tile("Serving", serving, SERVING[report.serving]), tile("Learned from", count(report.examples), "pages with a satisfied click"));
    fill(left, card("On recent pages", recent(report)), card("Against held-out sessions", arms(report)));
    fill(right, card("Learned weights", weights(report)));
  };
}

function gain({ mean, low, high, verdict }, measure) {
  const scale = 50 / Math.max(Math.abs(low), Math.abs(high), 0.01) / 1.1;
  const span = h("span", { style: `margin-left:${50 + low * scale}%;width:${Math.max((high - low) * scale, 1)}%;background:currentColor` });
  return [
    h("div", { class: "heading" }, h("h3", null, `${signed(mean, 3)} ${measure}`), tag(verdict, TONES[verdict])),
    h("div", { class: `bar ${TONES[verdict] ?? "soft"}`, style: "background:var(--page)", "aria-hidden": "true" }, span),
    h("div", { class: "heading soft", "aria-hidden": "true" }, ["engine better", "0", "ours better"].map((text, n) => h("span", { style: `flex:1;text-align:${["left", "center", "right"][n]}` }, text))),
    empty(`95% interval: ${signed(low, 3)} to ${signed(high, 3)}.`),
  ];
}

function recent({ examples, recent_gain }) {
  if (!examples) return empty("Nothing to compare yet. It learns from closed pages with a satisfied click; ", code("goalstream evaluate rerank"), " tries it on a log.");
  return [gain(recent_gain, "average precision"), empty("Our order less the engine's, on about the last 500 pages, each scored before it was learned from.")];
}

function arms(report) {
  const body = Object.entries(report.arms).map(([name, arm]) => [name, figure(count(arm.pages)), figure(percent(arm.satisfied)), figure(arm.mrr.toFixed(3))]);
  return [
    report.gain_over_holdout ? gain(report.gain_over_holdout, "reciprocal rank") : empty("For a live comparison, serve with ", code("--holdout 0.1"), " and copy each reply's ", code("arm"), " into its impression."),
    body.length > 0 && table(["Arm", "Pages", "Satisfied", "MRR"], body),
  ];
}

function weights(report) {
  if (!report.examples) return empty("They will be listed here, largest first.");
  const largest = Object.entries(report.weights).sort((a, b) => Math.abs(b[1]) - Math.abs(a[1]));
  return table(["Feature", "Weight"], largest.slice(0, 12).map(([name, weight]) => [h("span", { title: name }, inWords(name)), figure(signed(weight))]));
}
