// Where search loses people: the app's list, and the evidence for one query.
import { request } from "./api.js";
import { box, button, count, figure, h, link, note, percent, soft, table, tag, theirs } from "./dom.js";
import { day } from "./time.js";

const LISTED = 10;
const FAILURES = {
  no_results: "no results",
  no_clicks: "few clicks",
  unsatisfied: "mostly bounces",
  far_down: "shown far down",
};

// A plain link could not carry the key.
export async function download(path, parameters, problem) {
  try {
    const reply = await request(path, parameters);
    const name = decodeURIComponent(reply.headers.get("Content-Disposition").split("UTF-8''")[1]);
    const href = URL.createObjectURL(await reply.blob());
    h("a", { href, download: name }).click();
    URL.revokeObjectURL(href);
    problem.hidden = true;
  } catch (error) {
    problem.textContent = `The download failed: ${error.message}.`;
    problem.hidden = false;
  }
}

// Returns the card, and the part of it that `failingTable` fills.
export function failingCard() {
  const problem = h("p", { class: "bad", role: "alert", hidden: true });
  const csv = button("Download CSV", () => download("v1/failing.csv", {}, problem), { class: "link" });
  const body = box("stack");
  const heading = box("heading", h("h2", null, "Failing searches"), csv);
  return [h("section", { class: "card wide" }, heading, problem, body), body];
}

export function failingTable(queries) {
  if (!queries.length) {
    return note("None. A query is listed if it has no results, few clicks, mostly bounces, or a goal shown far down.");
  }
  const row = ({ query, kind, searches, lost, goal }) => [
    link("query", query),
    [tag(FAILURES[kind], "bad"), goal && [" ", theirs(goal.label), soft(` ${percent(goal.share)} of users`)]],
    figure(count(searches)),
    figure(count(lost)),
  ];
  return [
    table(["Query", "Problem", "Recent searches", "Lost"], queries.slice(0, LISTED).map(row)),
    note("Lost is an estimate of the searches that would otherwise have ended with a satisfied click."),
  ];
}

export function trendTable(days) {
  const part = (some, searches) => figure(searches ? percent(some / searches) : "");
  const row = ({ time, searches, empty, clicked, satisfied }) => [
    day(time + new Date(time).getTimezoneOffset() * 60000),
    figure(count(searches)),
    ...[empty, clicked, satisfied].map((some) => part(some, searches)),
  ];
  return table(["Day (UTC)", "Searches", "No results", "Clicked", "Satisfied"], days.toReversed().map(row));
}

export function shownTable(shown) {
  if (!shown.length) return note("The list was empty.");
  const row = ({ id, title, clicks }, n) => [figure(n + 1), theirs(title || id), figure(count(clicks))];
  return table(["Rank", "Result", "Recent clicks"], shown.map(row));
}
