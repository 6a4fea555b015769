// One query: its goals, their history, and the commands that correct them.
import { get } from "./api.js";
import { chart } from "./chart.js";
import { confirmCommand } from "./commands.js";
import { box, button, card, counted, dot, fill, h, note, pageLink, percent, rows, soft, tag, theirs } from "./dom.js";
import { download, shownTable, trendTable } from "./failing.js";
import { KINDS, basisInWords, colourOf, problems } from "./goals.js";
import { queryFinder, queryRow } from "./queries.js";
import { chosenRange, day, isInRange, rangePicker } from "./time.js";

const LISTED_RESULTS = 5;
// A share of fewer searches than this is mostly chance, so it is drawn hollow.
const FEW_SEARCHES = 20;

const searches = (number) => counted(number, "clicked search", "clicked searches");

export function queryPage(main, { name: query, refresh }) {
  const total = soft();
  const summary = box("wide heading");
  const [goals, evidence] = [box("wide cards"), box("wide cards")];
  const shares = chart("Each goal's share over time; the CSV has the figures");
  const satisfaction = chart("Each goal's satisfaction over time; the CSV has the figures");
  const remark = note();
  const problem = h("p", { class: "bad", role: "alert", hidden: true });
  const csv = button("Download CSV", () => download("v1/history.csv", { query, ...range }, problem), { class: "link" });
  const section = (...body) => h("section", { class: "card wide", hidden: true }, body);
  const charts = [
    section(box("heading", h("h2", null, "Shares over time"), csv), problem, shares.element, remark),
    section(h("h2", null, "Searches with a satisfied click"), satisfaction.element),
  ];
  const heading = box("controls", h("h1", null, theirs(query)), total);
  const controls = box("controls", rangePicker(refresh), queryFinder());
  main.append(box("wide heading", heading, controls), summary, charts[0], goals, evidence, charts[1]);
  let similar;
  let range;

  return async (server) => {
    const [detail, history] = await Promise.all([get("v1/query", { query }), get("v1/history", { query })]);
    const isKnown = detail.sessions > 0;
    const commands = server.role === "admin" && commandsFor(detail, refresh);
    fill(total, isKnown && searches(detail.sessions));
    const hasEvidence = detail.days.length > 0;
    if (!isKnown && !hasEvidence) similar ??= (await get("v1/queries", { search: query, limit: 10 })).queries;
    fill(summary, isKnown && summaryOf(detail, commands, server));
    fill(goals, isKnown || hasEvidence ? detail.goals.map((goal) => goalCard(goal, detail, commands)) : unknown(similar));
    const [trend, shown] = [trendTable(detail.days), shownTable(detail.shown)];
    fill(evidence, hasEvidence && [card("Searches by day", trend), card("The latest day's first list", shown)]);
    for (const one of charts) one.hidden = !history.periods.length;
    if (!history.periods.length) return;

    const last = Math.max(history.periods.at(-1).end, ...history.alerts.map(({ time }) => time));
    range = chosenRange(history.periods[0].start, last, Date.now());
    const periods = history.periods.filter(({ start, end }) => end >= range.from && start <= range.to);
    const alerts = history.alerts.filter(({ time }) => isInRange(time, range));
    const marks = alerts.map(({ time, kind }) => ({ time, text: KINDS[kind] }));
    shares.draw({ series: seriesOf(periods, detail.goals, "share", 0), range, marks });
    satisfaction.draw({ series: seriesOf(periods, detail.goals, "satisfaction", null), range, marks });
    fill(remark, remarkOn(periods));
  };
}

function remarkOn(periods) {
  if (!periods.length) return "The query had no clicked searches in this time range.";
  return [
    periods.some(({ sessions }) => sessions < FEW_SEARCHES) && `A hollow point has under ${FEW_SEARCHES} searches. `,
    "The goals below give long-run shares, which follow a change more slowly.",
  ];
}

// A line for each label that each goal has had. It is dashed if the goal has retired, or has another label now.
function seriesOf(periods, goals, measure, valueIfAbsent) {
  const ids = new Set(periods.flatMap((period) => period.goals.map(({ id }) => id)));
  const retired = [...ids].filter((id) => !goals.some((goal) => goal.id === id));
  return [...ids].flatMap((id) => {
    const entries = periods.map((period) => period.goals.find((goal) => goal.id === id));
    const current = goals.find((goal) => goal.id === id);
    const last = current ? entries.length - 1 : entries.findLastIndex(Boolean);
    const lines = [];
    for (let n = entries.findIndex(Boolean); n <= last; n++) {
      const { start, end, sessions } = periods[n];
      const label = entries[n]?.label ?? lines.at(-1).label;
      if (label !== lines.at(-1)?.label) lines.push({ label, points: [] });
      const value = entries[n]?.[measure] ?? valueIfAbsent;
      const isFaint = sessions < FEW_SEARCHES;
      // A line to a period that has only just begun would look like a sudden change.
      const isApart = isFaint && n === periods.length - 1 && 3 * sessions < periods[n - 1]?.sessions;
      lines.at(-1).points.push({ start, end, value, isFaint, isApart, remark: searches(sessions) });
    }
    return lines.map(({ label, points }, n) => {
      const isDashed = n < lines.length - 1 || label !== current?.label;
      const name = isDashed ? `${label || "A retired goal"} (to ${day(points.at(-1).end)})` : label;
      return { name, colour: colourOf(id, goals, retired), isDashed, points };
    });
  });
}

function summaryOf(detail, commands, server) {
  const tooFew = `It has no goals yet. They take at least ${server.min_query_sessions} clicked searches.`;
  const basis = detail.goals.length ? basisInWords(detail.basis, detail.goals.length) : tooFew;
  const reset = commands && button("Reset query", commands.reset, { class: "link" });
  return [h("p", { class: "grows" }, basis), box("actions", pageLink("try", "Try this query", detail.query), reset)];
}

function unknown(similar) {
  const advice = "Its text is kept once two people have clicked on it, or five have searched for it. Check the spelling and the app.";
  return card(
    "Nothing is known of this query",
    note(advice),
    similar.length > 0 && [h("h3", null, "Queries with this text in them"), rows(similar, queryRow)],
  );
}

function goalCard(goal, detail, commands) {
  const facts = [
    goal.satisfaction !== null && `${percent(goal.satisfaction)} satisfied`,
    goal.first_rank && `first shown at ${goal.first_rank}`,
    goal.id,
  ];
  const name = h("h3", null, dot(colourOf(goal.id, detail.goals)), theirs(goal.label));
  const isMerged = goal.merged.length > 0;
  const unlisted = goal.results.length - LISTED_RESULTS;
  const action = (text, command) => button(text, () => command(goal), { class: "link" });
  return h(
    "section",
    { class: "card goal" },
    box("heading", name, h("b", null, percent(goal.share))),
    note(facts.filter(Boolean).join(" · ")),
    h("p", null, goal.hidden && [tag("hidden"), " "], isMerged && [tag("merged"), " "], problems(goal)),
    note(theirs(goal.keywords.join(", "))),
    rows(goal.results.slice(0, LISTED_RESULTS), resultRow),
    unlisted > 0 && note(`and ${unlisted} more`),
    commands &&
      box(
        "actions",
        action("Rename", commands.rename),
        action(goal.hidden ? "Show" : "Hide", commands.hide),
        detail.goals.length > 1 && action("Merge", commands.merge),
        isMerged && action("Separate", commands.separate),
      ),
  );
}

function resultRow({ id, title }) {
  const name = theirs(title || id);
  const isWebPage = /^https?:\/\//i.test(id);
  const shown = isWebPage ? h("a", { href: id, rel: "noopener noreferrer", target: "_blank" }, name) : name;
  return [shown, title && box("soft", theirs(id))];
}

function commandsFor({ query, goals }, done) {
  const about = (verb, name) => ({ verb, title: [`${verb} “`, theirs(name), "”"], done });
  return {
    reset() {
      const explanation = "Its goals, click rates and history are dropped, and learned afresh. This cannot be undone.";
      confirmCommand({ ...about("Reset", query), explanation, route: "reset", body: () => ({ query }) });
    },
    rename(goal) {
      const fields = h("input", { "aria-label": "Label", dir: "auto", value: goal.label, maxlength: 200 });
      const explanation = "Your users see this label on its group. An empty one gives the goal its learned label back.";
      const body = () => ({ query, goal: goal.id, label: fields.value });
      confirmCommand({ ...about("Rename", goal.label), explanation, fields, route: "goal", body });
    },
    hide(goal) {
      const explanation = "A hidden goal is neither published nor used to group or rank, but it is still learned.";
      const body = () => ({ query, goal: goal.id, hidden: !goal.hidden });
      confirmCommand({ ...about(goal.hidden ? "Show" : "Hide", goal.label), explanation, route: "goal", body });
    },
    merge(goal) {
      const options = goals
        .filter(({ id }) => id !== goal.id)
        .toSorted((a, b) => a.hidden - b.hidden)
        .map(({ id, label, hidden }) => h("option", { value: id }, label, hidden && " (hidden: this will hide both)"));
      const fields = h("select", { "aria-label": "Merge into" }, options);
      const explanation = "Its results and its share go to the goal that you choose. You can separate them again.";
      const body = () => ({ query, goal: goal.id, into: fields.value });
      confirmCommand({ ...about("Merge", goal.label), explanation, fields, route: "merge", body });
    },
    separate(goal) {
      const explanation = "The goals that were merged into this one stand by themselves again.";
      const body = () => ({ query, goal: goal.id, into: null });
      confirmCommand({ ...about("Separate", goal.label), explanation, route: "merge", body });
    },
  };
}
