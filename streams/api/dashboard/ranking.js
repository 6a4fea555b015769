// A re-ranked list, with the reasons for its moves in words.
import { box, figure, h, signed, table, theirs } from "./dom.js";

const LISTED = 30;
const REASONS = 3;
const WORDS = {
  engine_rank: "the engine's rank",
  displacement: "how far we had moved it",
  clickcount_url_total: "clicked before",
  clickcount_url_sat: "satisfied before",
  clickcount_url_unsat: "unsatisfied before",
  repeated_unsat: "left unsatisfied again and again",
  sat_click_urls: "rank, given satisfying results so far",
  unsat_click_urls: "rank, given unsatisfying results so far",
  sat_click_count: "rank, given satisfied clicks so far",
  unsat_click_count: "rank, given unsatisfied clicks so far",
  domain_click_total: "its domain was clicked",
  domain_click_sat: "its domain satisfied",
  domain_click_unsat: "its domain did not satisfy",
  shown_before: "shown before",
  passed_over: "shown and not clicked",
  skipped_before: "skipped for a lower result",
  on_last_page: "on the last page",
  query_sat_rate: "how it satisfies this query's users",
  query_click_rate: "how this query's users click it",
  app_sat_rate: "how it satisfies across queries",
  app_exposure: "how often it is shown",
  session_goal: "fit with this session's goal",
  similar_queries: "how it satisfies similar queries",
  similar_queries_if_rare: "how it satisfies similar queries, for a rare one",
  query_conversions: "its conversions for this query",
  app_conversion_rate: "how it converts across queries",
  query_in_title: "the query's words in its title",
  engine_score: "the engine's score",
  bounce_limit: "the session bounced off it",
  cover_goals: "the best result of a large goal",
};

export function inWords(feature) {
  const [, field, kind] = feature.match(/^fields\.(.*?)(?:\.(liking|rate))?$/s) ?? [];
  if (kind === "liking") return `the session's liking for its ${field}`;
  if (kind === "rate") return `how results with its ${field} satisfy`;
  return field ? `its ${field}` : (WORDS[feature] ?? feature);
}

export function move(rise) {
  if (!rise) return "";
  return h("span", { class: `number ${rise > 0 ? "good" : "bad"}` }, `${rise > 0 ? "▲" : "▼"} ${Math.abs(rise)}`);
}

// `results` are those of a reply from /v1/rerank with `explain`, and `titleOf` names one by its id.
export function rankingTable(results, titleOf) {
  const first = Math.min(...results.map((result) => result.engine_rank));
  const placed = results.map((result, n) => ({ ...result, place: result.shadow_rank ?? first + n }));
  placed.sort((a, b) => a.place - b.place);
  const lead = leads(placed);
  const row = (result) => [
    figure(result.place),
    figure(move(result.engine_rank - result.place)),
    [theirs(titleOf(result.id)), reasons(result, placed, lead, titleOf).map((reason) => box("soft", reason))],
  ];
  return table(["Now", "Move", "Result, and why"], placed.slice(0, LISTED).map(row));
}

// What every result shares moves none of them, so each contribution is measured from the middle of the list.
function leads(results) {
  const part = (result, feature) => result.explain?.[feature]?.contribution ?? 0;
  const features = new Set(results.flatMap((result) => Object.keys(result.explain ?? {})));
  features.delete("engine_rank");
  const middles = [...features].map((feature) => {
    const parts = results.map((result) => part(result, feature)).sort((a, b) => a - b);
    const central = parts.slice((parts.length - 1) >> 1, (parts.length >> 1) + 1);
    return [feature, central.reduce((a, b) => (Math.abs(b) < Math.abs(a) ? b : a))];
  });
  const of = (result) => new Map(middles.map(([feature, middle]) => [feature, part(result, feature) - middle]));
  return new Map(results.map((result) => [result, of(result)]));
}

// Each result that this one has changed places with is put down to the feature that did most to part the two. That
// feature is a reason of whichever of them it sets further from the rest of the list.
function reasons(result, results, lead, titleOf) {
  const direction = Math.sign(result.engine_rank - result.place);
  const isCrossed = (other) =>
    direction * (result.engine_rank - other.engine_rank) > 0 && direction * (other.place - result.place) > 0;
  const own = new Set();
  const others = new Map();
  for (const other of results.filter(isCrossed)) {
    const gap = (feature) => direction * (lead.get(result).get(feature) - lead.get(other).get(feature));
    const [feature] = [...lead.get(result).keys()].sort((a, b) => gap(b) - gap(a));
    if (!feature || gap(feature) <= 0) continue;
    if (Math.abs(lead.get(result).get(feature)) >= Math.abs(lead.get(other).get(feature))) {
      own.add(feature);
    } else {
      others.set(feature, [...(others.get(feature) ?? []), other]);
    }
  }
  const ofItsOwn = [...own].map((feature) => `${signed(lead.get(result).get(feature))} ${inWords(feature)}`);
  const ofOthers = [...others].map(([feature, crossed]) => {
    const who = crossed.length > 1 ? `${crossed.length} results` : ["“", theirs(titleOf(crossed[0].id)), "”"];
    return [who, ` ${direction > 0 ? "fell below" : "rose above"} it: ${inWords(feature)}`];
  });
  return [...ofItsOwn, ...ofOthers].slice(0, REASONS);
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
