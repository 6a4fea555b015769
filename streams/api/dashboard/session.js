import { get } from "./api.js";
import { card, empty, figure, fill, finder, h, link, rows, signed, soft, table, tag, when } from "./dom.js";
import { inWords } from "./features.js";

const TONES = { satisfied: "good", unsatisfied: "bad", orphan: "warn", open: "soft" };
const ARMS = { holdout: "This session is held out, so it gets the engine's order.", shadow: "In shadow: the engine's order is served, and this is what ours would be.", engine: "The engine's order is being served: see Re-ranking." };

export function sessionPage(main, session) {
  const [left, right] = [h("div", { class: "stack" }), h("div", { class: "stack" })];
  main.append(h("div", { class: "wide heading" }, h("h1", null, "Session ", soft(session)), finder("session", "Session id", session)), left, right);

  return async () => {
    const found = session && (await get("v1/inspect", { session }));
    if (!found?.timeline?.length && !found?.signal?.version) {
      const { sessions } = await get("v1/overview");
      const advice = session ? "Nothing is stored under that id. Sessions are kept until 30 minutes after they close; check the id and the app." : "Type a session's id above, or pick one that has clicked lately.";
      fill(left, card(session ? "No such session" : "Choose a session", empty(advice), rows(sessions, (id) => link("session", id))));
      return fill(right);
    }
    const name = (id) => (Object.hasOwn(found.titles, id) ? found.titles[id] : id);
    fill(left, card("Timeline", timeline(found.timeline, name)), card("Counters", counters(found.signal, name)));
    fill(right, found.ranking && card(["If it searched for “", link("query", found.query), "” again"], ranking(found.ranking, name)));
  };
}

function timeline(steps, name) {
  if (!steps.length) return empty("This session has closed. Only its counters are left.");
  const detail = (step) => [step.query && link("query", step.query), step.result && name(step.result), " ", soft(facts(step)), " ", step.verdict && tag(step.verdict, TONES[step.verdict])];
  const facts = (step) => [step.rank && `rank ${step.rank}`, step.dwell_s !== undefined && `${step.dwell_s} s`].filter(Boolean).join(", ");
  return table(["Time", "Event"], steps.map((step) => [figure(when(step.time)), [h("b", null, step.type), " ", detail(step)]]));
}

function counters({ urls, domains }, name) {
  if (!Object.keys(urls).length) return empty("No click has been judged yet. One is, as soon as its dwell is known.");
  const of = (counts, label) => Object.entries(counts).map(([id, { sat, unsat }]) => [label(id), figure(sat), figure(unsat)]);
  return table(["Result or domain", "Satisfied", "Not"], [...of(urls, name), ...of(domains, (domain) => [domain, " ", soft("domain")])]);
}

function ranking({ arm, results }, name) {
  const first = Math.min(...results.map((result) => result.engine_rank));
  const placed = results.map((result, n) => ({ ...result, place: result.shadow_rank ?? first + n })).sort((a, b) => a.place - b.place);
  const row = (result) => {
    const rise = result.engine_rank - result.place;
    const move = rise ? h("span", { class: rise > 0 ? "good" : "bad" }, `${rise > 0 ? "▲" : "▼"} ${Math.abs(rise)}`) : "";
    return [figure(result.place), figure(move), [name(String(result.id)), reasons(result, results, rise)]];
  };
  return [ARMS[arm] && empty(ARMS[arm]), table(["Now", "Move", "Result, and why"], placed.slice(0, 30).map(row))];
}

// What every result shares moves none of them, so each feature is measured from the middle of the list.
function reasons(result, results, rise) {
  const part = (one, feature) => one.explain?.[feature]?.contribution ?? 0;
  const middle = (feature) => results.map((one) => part(one, feature)).sort((a, b) => a - b)[results.length >> 1];
  const features = new Set(results.flatMap((one) => Object.keys(one.explain ?? {})));
  features.delete("engine_rank");
  const parts = [...features].map((feature) => [feature, part(result, feature) - middle(feature)]).filter(([, lead]) => Math.abs(lead) >= 0.1);
  const largest = parts.sort((a, b) => Math.abs(b[1]) - Math.abs(a[1])).slice(0, 3);
  const said = largest.map(([feature, lead]) => `${signed(lead)} ${inWords(feature)}`).join(" · ");
  return h("div", { class: "soft" }, said || (rise ? "others moved past it" : ""));
}
