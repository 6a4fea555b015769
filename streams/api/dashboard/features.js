// The ranker's features, in words.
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
