// A re-ranked list, with the reasons for its moves in words.
import { box, figure, h, table, theirs } from "./dom.js";

const LISTED = 30;

export function move(rise) {
  if (!rise) return "";
  return h("span", { class: `number ${rise > 0 ? "good" : "bad"}` }, `${rise > 0 ? "▲" : "▼"} ${Math.abs(rise)}`);
}

// `results` are those of a reply from /v1/rerank with `explain`, and `titleOf` names one by its id.
export function rankingTable(results, titleOf) {
  const first = Math.min(...results.map((result) => result.engine_rank));
  const placed = results.map((result, n) => ({ ...result, place: result.shadow_rank ?? first + n }));
  placed.sort((a, b) => a.place - b.place);
  const row = (result) => [
    figure(result.place),
    figure(move(result.engine_rank - result.place)),
    [theirs(titleOf(result.id)), (result.why ?? []).map((reason) => box("soft", theirs(reason)))],
  ];
  return table(["Now", "Move", "Result, and why"], placed.slice(0, LISTED).map(row));
}

// Says why a reply is not in our order, if it is not.
export function armInWords({ arm, degraded }) {
  if (degraded) return "The store did not answer in time, so this is the engine's order.";
  return {
    holdout: "This session is held out, so it gets the engine's order.",
    shadow: "In shadow, the engine's order is served. This is what ours would be.",
    engine: "The engine's order is being served.",
  }[arm];
}
