// What is being served, and how our order compares with the engine's.
import { chosenApp, get } from "./api.js";
import { confirmCommand } from "./commands.js";
import {
  banner,
  box,
  button,
  card,
  code,
  count,
  figure,
  fill,
  h,
  note,
  percent,
  signed,
  table,
  tag,
  theirs,
  tile,
} from "./dom.js";

const ENGINE = "the engine's order";
const SERVED_BY_MODE = {
  off: [ENGINE, "re-ranking is off"],
  shadow: [ENGINE, "in shadow, ours is only worked out"],
};
const SERVED_BY_GUARD = {
  cautious: ["a cautious order", "the engine's, except after repeated bounces"],
  learned: ["learned weights", "they do better than the engine"],
  engine: [ENGINE, "what was learned does no better"],
};
const MODES = {
  on: "on: serve our order",
  shadow: "shadow: serve the engine's order, and report ours",
  off: "off: serve the engine's order",
  default: "default: follow each server's --rerank",
};
const TONES = { "a gain": "good", harm: "bad" };
const ARMS = { goalstream: "re-ranked", holdout: "held out", engine: "not re-ranked" };
const inPoints = (share) => `${signed(100 * share, 1)} points`;
const inPercent = (share) => `${signed(100 * share, 1)}%`;
const plainly = (gain) => signed(gain, Math.abs(gain) < 10 ? 3 : 0);
const GAINS = [
  ["gain_over_holdout", "Reciprocal rank of the first satisfied click", plainly],
  ["click_gain_over_holdout", "Searches with a click", inPoints],
  ["satisfaction_gain_over_holdout", "Searches with a satisfied click", inPoints],
  ["conversion_gain_over_holdout", "Conversions a person", plainly],
  ["value_gain_over_holdout", "Value a person", plainly],
];

export function rankerPage(main, { refresh }) {
  const [controls, tiles, left, right] = ["controls", "wide tiles", "stack", "stack"].map((names) => box(names));
  main.append(box("wide heading", h("h1", null, "Re-ranking"), controls), tiles, left, right);

  return async (server) => {
    const report = await get("v1/ranker");
    const switchIt = () => confirmSwitch(report.mode, refresh);
    fill(controls, server.role === "admin" && button("Switch re-ranking", switchIt, { value: report.mode }));
    fill(
      tiles,
      tile("Mode", report.mode),
      tile("Serving", ...(SERVED_BY_MODE[report.mode] ?? SERVED_BY_GUARD[report.serving])),
      tile("Learned from", count(report.examples), "searches with a satisfied click"),
    );
    fill(left, card("Against the holdout", holdout(report)));
    fill(right, card("On recent searches", recent(report)), card("Learned weights", weights(report)));
  };
}

function confirmSwitch(current, done) {
  const option = ([value, text]) => h("option", { value, selected: value === current }, text);
  const fields = h("select", { "aria-label": "Mode" }, Object.entries(MODES).map(option));
  const explanation = ["This takes effect at once in every server, for the app ", theirs(chosenApp()), " only."];
  const body = () => ({ mode: fields.value });
  confirmCommand({ title: "Switch re-ranking", explanation, fields, verb: "Switch", route: "ranker", body, done });
}

function gain({ mean, low, high, verdict }, measure, inUnits) {
  const scale = 45 / Math.max(Math.abs(low), Math.abs(high), 1e-9);
  const style = `margin-left:${50 + low * scale}%;width:${Math.max((high - low) * scale, 1)}%`;
  return box(
    "gain",
    box("heading", h("span", null, `${measure} `, h("b", null, inUnits(mean))), tag(verdict, TONES[verdict])),
    h("div", { class: `bar interval ${TONES[verdict] ?? "soft"}`, "aria-hidden": "true" }, h("span", { style })),
    note(`95% interval: ${inUnits(low)} to ${inUnits(high)}`),
  );
}

function recent({ examples, recent_gain }) {
  if (!examples) {
    const tryIt = [code("goalstream evaluate rerank"), " tries it on a log."];
    return note("Nothing to compare yet. It learns from closed searches with a satisfied click. ", tryIt);
  }
  const method = "This is our order less the engine's, on about the last 1,500 searches, each scored before it taught.";
  return [gain(recent_gain, "Estimated change in satisfied clicks", inPercent), note(method)];
}

function holdout(report) {
  const { arms } = report;
  const line = ([name, arm]) => [
    ARMS[name] ?? name,
    ...[count(arm.people), count(arm.pages), percent(arm.satisfied), count(arm.conversions)].map((text) =>
      figure(text),
    ),
    figure(arm.value.toLocaleString([], { maximumFractionDigits: 2 })),
  ];
  const headings = ["Arm", "People", "Searches", "Satisfied", "Conversions", "Value"];
  const converts = Object.values(arms).some((arm) => arm.conversions);
  const gains = GAINS.map(([name, measure, inUnits]) => {
    if (report[name]) return gain(report[name], measure, inUnits);
    return note(`${measure}: ${converts ? "too few people have any so far" : "no conversion has been logged"}.`);
  });
  return [
    report.holdout_warning && banner("warn", report.holdout_warning),
    report.gain_over_holdout
      ? [note("Each figure is the re-ranked arm less the held-out one."), gains]
      : waiting(report),
    Object.keys(arms).length > 0 && table(headings, Object.entries(arms).map(line)),
  ];
}

// Why there is no comparison yet, and what to do about it.
function waiting({ holdout: share, arms, mode, serving }) {
  const copyArm = ["copy each reply's ", code("arm"), " into its impression, or ask for ", code("record"), "."];
  if (!share && !arms.holdout) {
    return note("There is no holdout. For a live comparison, serve with ", code("--holdout 0.1"), ", and ", copyArm);
  }
  if (mode !== "on" || serving === "engine") {
    return note("Everybody gets the engine's order at present, so the holdout has nothing to be compared with.");
  }
  const running = share ? `A holdout of ${percent(share)} is running` : "A holdout is running";
  if (!arms.holdout && !arms.goalstream) {
    return note(`${running}, but no closed session has named its arm yet. If this lasts, `, copyArm);
  }
  return note(`${running}, but it is too early to compare. Wait until each arm has about 20 people with clicks.`);
}

function weights(report) {
  if (!report.examples) return note("They will be listed here, largest first.");
  const largest = Object.entries(report.weights).sort((a, b) => Math.abs(b[1]) - Math.abs(a[1]));
  const line = ([name, weight]) => [h("span", { title: name }, theirs(report.meanings[name])), figure(signed(weight))];
  return table(["Feature", "Weight"], largest.slice(0, 12).map(line));
}
