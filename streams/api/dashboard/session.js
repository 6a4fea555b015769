// One session: what it did, and what that does to its latest list.
import { get } from "./api.js";
import {
  address,
  box,
  card,
  counted,
  figure,
  fill,
  form,
  h,
  link,
  note,
  pageLink,
  rows,
  soft,
  table,
  tag,
  theirs,
} from "./dom.js";
import { armInWords, rankingTable } from "./ranking.js";
import { ZONE, day, timeOfDay } from "./time.js";

const TONES = { satisfied: "good", unsatisfied: "bad", orphan: "warn" };
const STEPS = { impression: "search", closed: "the session closed" };

export function sessionPage(main, { name: session }) {
  const [state, left, right] = [h("span"), box("stack"), box("stack")];
  const label = "Session id";
  const input = h("input", { type: "search", "aria-label": label, placeholder: label, value: session, required: true });
  const finder = form(() => (location.hash = address("session", input.value)), input, h("button", null, "Open"));
  const heading = box("controls", h("h1", null, "Session ", soft(theirs(session))), state);
  main.append(box("wide heading", heading, finder), left, right);

  return async () => {
    const found = session && (await get("v1/inspect", { session }));
    fill(state, found?.is_closed && tag("closed"));
    if (!found?.timeline?.length && !found?.signal?.version) {
      fill(left, choice(session, (await get("v1/overview")).sessions));
      return fill(right);
    }
    const titleOf = (id) => (Object.hasOwn(found.titles, id) ? found.titles[id] : String(id));
    fill(left, card("Timeline", timeline(found, titleOf)), card("Counters", counters(found.signal, titleOf)));
    fill(right, found.ranking && ranking(found, titleOf));
  };
}

function choice(session, recent) {
  const links = rows(recent, (id) => link("session", id));
  if (!session) return card("Choose a session", note("Type its id above, or pick one that has clicked lately."), links);
  const advice = "Closed sessions are kept for up to 7 days by default. If it is newer, check the id and the app.";
  return card("No such session", note(advice), links);
}

function timeline({ timeline: steps, left_out }, titleOf) {
  const line = (step) => {
    const facts = [step.rank && `rank ${step.rank}`, step.dwell_s !== undefined && `${step.dwell_s} s`];
    const parts = [
      h("b", null, STEPS[step.type] ?? step.type),
      step.query && link("query", step.query),
      step.result && theirs(titleOf(step.result)),
      h("span", { class: "soft number" }, facts.filter(Boolean).join(", ")),
      step.verdict && tag(step.verdict, TONES[step.verdict]),
    ];
    return [figure(timeOfDay(step.time)), parts.map((part) => [part, " "])];
  };
  return [
    left_out > 0 && note(`Its first ${counted(left_out, "step")} are not listed.`),
    steps.length > 0 && [
      note(`It starts on ${day(steps[0].time)}. Times are in ${ZONE}.`),
      table(["Time", "Event"], steps.map(line)),
    ],
  ];
}

function counters({ urls, domains }, titleOf) {
  if (!Object.keys(urls).length) return note("No click has been judged. One is as soon as its dwell is known.");
  const lines = (counts, label) =>
    Object.entries(counts).map(([id, { sat, unsat }]) => [label(id), figure(sat), figure(unsat)]);
  const ofResults = lines(urls, (id) => theirs(titleOf(id)));
  const ofDomains = lines(domains, (domain) => [theirs(domain), soft(" domain")]);
  return table(["Result or domain", "Satisfied", "Not"], [...ofResults, ...ofDomains]);
}

function ranking({ query, ranking: reply, is_closed }, titleOf) {
  const what = query ? ["for “", link("query", query), "”"] : "this page";
  const title = is_closed ? ["Had it searched ", what, " again"] : ["If it searched ", what, " again"];
  const why = armInWords(reply);
  return card(
    title,
    why && note(why, " See ", pageLink("ranker", "Re-ranking"), "."),
    rankingTable(reply.results, titleOf),
  );
}
