import { get } from "./api.js";
import { chartBox, draw } from "./chart.js";
import { card, code, count, empty, fill, finder, h, link, rows, soft, tag, tile, when } from "./dom.js";
import { KINDS, moves, problems, shareBar } from "./goals.js";

const MINUTE = 60000;
const TROUBLES = { clicks_vanished: "Clicks have vanished", clicks_orphaned: "Clicks match no impression", clicks_late: "Clicks are running late" };

export function overviewPage(main) {
  const [notices, tiles, left, right] = ["wide stack", "wide tiles", "stack", "stack"].map((names) => h("div", { class: names }));
  const chart = chartBox("Searches and clicks a minute");
  const traffic = h("div", { class: "wide" }, card("Searches and clicks a minute", chart));
  main.append(h("div", { class: "wide heading" }, h("h1", null, "Overview"), finder("query", "Find a query")), notices, tiles, left, right, traffic);

  return async (health) => {
    const app = await get("v1/overview");
    // The latest minute is not over.
    const minutes = app.traffic.length > 1 ? app.traffic.slice(0, -1) : app.traffic;
    fill(notices, noticesOf(app, health));
    fill(tiles, tilesOf(minutes.at(-1), health));
    fill(left, card("Drifting queries", alertsOf(app.alerts)), card("Badly served goals", badlyServed(app.badly_served)), card("Recent sessions", sessionsOf(app.sessions)));
    fill(right, card("Top queries", topQueries(app.top)));
    traffic.hidden = !minutes.length;
    const line = (name, colour) => ({ name, colour, points: withGaps(minutes).map((minute) => [minute.time, minute[name] ?? 0]) });
    draw(chart, [line("searches", "#2f74d0"), line("clicks", "#2a9d6f")]);
  };
}

// A line between two busy minutes would hide the silence between them.
function withGaps(minutes) {
  return minutes.flatMap((minute, n) => {
    const next = minutes[n + 1]?.time;
    return next - minute.time > MINUTE ? [minute, { time: minute.time + MINUTE }, { time: next - MINUTE }] : [minute];
  });
}

function noticesOf(app, health) {
  const banner = (tone, ...text) => h("p", { class: `banner ${tone}` }, text);
  return [
    health.status === "stalled" && banner("bad", "A task has stopped making progress. ", code("goalstream status"), " shows which."),
    app.trouble && banner("bad", `${TROUBLES[app.trouble]}, so learning is paused. Check the tracker that sends them.`),
    app.frozen && banner("warn", "Learning is frozen. ", code("goalstream thaw"), " resumes it."),
    !app.traffic.length && !app.top.length &&
      card("No traffic yet",
        h("p", null, "Post impressions and clicks to ", code("/v1/events"), ", or publish a log with ", code("goalstream send"), ". They show here within a minute."),
        h("p", null, "To look around first, run ", code("goalstream demo"), ".")),
  ];
}

function tilesOf(minute, { clock, counts }) {
  return [
    minute && tile("Searches a minute", count(minute.searches), `at ${when(minute.time)}`),
    minute?.searches > 0 && tile("Clicks a search", (minute.clicks / minute.searches).toFixed(2), "in that minute"),
    clock && tile("Clock", behind(Date.now() - clock), when(clock)),
    counts?.records > 0 && [
      tile("Rejected", count(counts.rejected), `of ${count(counts.records)} records`),
      tile("Orphan clicks", count(counts.orphan_clicks), `of ${count(counts.clicks)} clicks`),
    ],
  ];
}

function behind(ms) {
  const [unit, size] = [["d", 1440 * MINUTE], ["h", 60 * MINUTE], ["min", MINUTE]].find(([, size]) => ms >= size) ?? [];
  return unit ? `${count(ms / size)} ${unit} behind` : "live";
}

function alertsOf(alerts) {
  if (!alerts.length) return empty("No alerts. A query is watched from its 100th clicked search; ", code("--webhook"), " sends alerts to Slack.");
  return rows(alerts.slice(0, 10), (alert) => [
    h("div", { class: "heading" }, h("h3", null, alert.query && [link("query", alert.query), " "], tag(KINDS[alert.kind], "bad")), soft(when(alert.time))),
    alert.detail ?? moves(alert),
  ]);
}

function badlyServed(goals) {
  if (!goals.length) return empty("None. A large goal is listed here if few of its users are satisfied, or if its results start far down.");
  return rows(goals.slice(0, 10), ({ query, goal }) => [link("query", query), ` ${goal.label} `, soft(`${Math.round(goal.share * 100)}% of users `), problems(goal)]);
}

function topQueries(top) {
  if (!top.length) return empty("No query has goals yet. That takes 8 clicked searches whose sessions have closed: send ", code("end"), " events to close them sooner.");
  return rows(top.slice(0, 20), (one) => [
    h("div", { class: "heading" }, h("h3", null, link("query", one.query)), soft(`${count(one.sessions)} sessions`)),
    shareBar(one.goals),
  ]);
}

function sessionsOf(sessions) {
  if (!sessions.length) return empty("Sessions that click will be listed here.");
  return h("div", { class: "legend" }, sessions.slice(0, 6).map((id) => link("session", id)));
}
