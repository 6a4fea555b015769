// The overview: an app's totals, traffic, alerts and busiest queries.
import { get } from "./api.js";
import { chart } from "./chart.js";
import {
  banner,
  box,
  card,
  code,
  count,
  counted,
  fill,
  h,
  link,
  note,
  pageLink,
  rows,
  soft,
  tag,
  tile,
} from "./dom.js";
import { failingCard, failingTable } from "./failing.js";
import { KINDS, moves } from "./goals.js";
import { queryFinder, queryRow, whyNoQueries } from "./queries.js";
import { DAY, HOUR, MINUTE, chosenRange, day, isInRange, isLog, rangePicker, when } from "./time.js";

const LISTED = 10;
const MOST_BARS = 200;
// Traffic is reported some 20 s after it happens, so a minute's count is whole only this long after its end.
const REPORTING_DELAY = 30000;
const TROUBLES = {
  clicks_vanished: "Clicks have vanished",
  clicks_orphaned: "Clicks match no impression",
  clicks_late: "Clicks are running late",
};

export function overviewPage(main, { refresh }) {
  const [notices, tiles, left, right] = ["wide stack", "wide tiles", "stack", "stack"].map((names) => box(names));
  const title = h("h2");
  const emptiness = note("There was no traffic in this time range.");
  const trafficChart = chart("Searches and clicks over time");
  const traffic = h("section", { class: "card wide", hidden: true }, title, emptiness, trafficChart.element);
  const controls = box("controls", rangePicker(refresh), queryFinder());
  const [failing, failures] = failingCard();
  main.append(box("wide heading", h("h1", null, "Overview"), controls), notices, failing, tiles, traffic, left, right);

  return async (server) => {
    const app = await get("v1/overview");
    const bars = app.traffic.length ? barsOf(app) : null;
    const alerts = app.alerts.filter(({ time }) => !bars || isInRange(time, bars.range));
    fill(notices, noticesOf(app));
    fill(tiles, tilesOf(app, server.health));
    failing.hidden = !app.totals.searches && !app.failing.length;
    fill(failures, failingTable(app.failing));
    fill(left, card("Alerts", alertsOf(alerts, app.alerts.length)), card("Recent sessions", sessionsOf(app.sessions)));
    fill(right, card("Top queries", topQueries(app.top, server)));
    traffic.hidden = !bars;
    if (!bars) return;
    fill(title, `Searches and clicks ${bars.unit}`);
    emptiness.hidden = bars.counts.length > 0;
    const series = (name, colour) => {
      const points = bars.counts.map((one) => ({ start: one.time, end: one.time + bars.step, value: one[name] }));
      return { name, colour, points };
    };
    const both = [series("searches", "#2f74d0"), series("clicks", "#5fc39a")];
    trafficChart.draw({ series: both, range: bars.range, bars: true });
  };
}

// The finest counts that cover the chosen range without too many bars.
function barsOf(app) {
  const levels = [
    { unit: "a minute", step: MINUTE, counts: app.traffic },
    { unit: "an hour", step: HOUR, counts: app.traffic_by_hour },
    { unit: "a day (UTC)", step: DAY, counts: app.traffic_by_day },
  ];
  const total = ({ counts }) => counts.reduce((sum, one) => sum + one.searches + one.clicks, 0);
  const isWhole = (level) => total(level) >= total(levels.at(-1));
  const first = levels.find(isWhole).counts[0].time;
  const last = app.traffic.at(-1).time + MINUTE;
  const { from, to } = chosenRange(first, isLog(last, app.now) ? last : Math.max(last, app.now), app.now);
  const fits = (level) => (isWhole(level) || level.counts[0].time <= from) && (to - from) / level.step <= MOST_BARS;
  const { unit, step, counts } = levels.find(fits) ?? levels.at(-1);
  const range = { from: Math.floor(from / step) * step, to: Math.ceil(to / step) * step };
  return { unit, step, range, counts: counts.filter(({ time }) => range.from <= time && time < range.to) };
}

function noticesOf(app) {
  const howToStart = [
    h("p", null, "Post impressions and clicks to ", code("/v1/events"), ", or use ", code("goalstream send"), "."),
    h("p", null, "To look around first, run ", code("goalstream demo"), "."),
  ];
  const advice = "Clicks that come late still count. Check the tracker that sends the clicks.";
  return [
    app.trouble && banner("bad", `${TROUBLES[app.trouble]}, so drift alerts are silenced. ${advice}`),
    app.frozen && banner("warn", "Learning is frozen. ", code("goalstream thaw"), " resumes it."),
    !app.totals.records && !app.traffic.length && !app.top.length && card("No traffic yet", howToStart),
  ];
}

function tilesOf(app, health) {
  const { records, searches, clicks, rejected, orphan_clicks } = app.totals;
  const why = (losses, whole) => [`of ${whole}`, losses > 0 && [" · ", pageLink("funnel", "why")]];
  return [
    app.traffic.length > 0 && rateTile(app, health),
    records > 0 && [
      tile("Searches", count(searches), "in all"),
      tile("Clicks", count(clicks), searches > 0 && `${(clicks / searches).toFixed(2)} a search`),
      tile("Rejected", count(rejected), why(rejected, counted(records, "record"))),
      tile("Orphan clicks", count(orphan_clicks), why(orphan_clicks, counted(clicks, "click"))),
    ],
    health.clock && !isLog(health.clock, app.now) && tile("Clock", behind(app.now - health.clock), "in all apps"),
  ];
}

function behind(lag) {
  // In silence the clock waits a minute or so before it runs on.
  if (lag < 2 * MINUTE) return "live";
  return lag < HOUR ? `${count(lag / MINUTE)} min behind` : `${count(lag / HOUR)} h behind`;
}

function rateTile({ traffic, now }, health) {
  const latest = traffic.at(-1);
  const name = "Searches a minute";
  if (health.status === "stalled") return tile(name, "unknown", "while the pipeline is stalled");
  if (isLog(latest.time, now)) return tile("Latest traffic", day(latest.time), "none since");
  const lastWhole = (Math.floor((now - REPORTING_DELAY) / MINUTE) - 1) * MINUTE;
  const whole = traffic.find(({ time }) => time === lastWhole);
  if (whole) return tile(name, count(whole.searches), "in the last whole minute");
  if (latest.time > lastWhole) return tile(name, count(latest.searches), "so far in the latest minute");
  return tile(name, "0", `none since ${when(latest.time + MINUTE)}`);
}

function alertsOf(alerts, countInAllTime) {
  if (!countInAllTime) {
    const webhook = [code("--webhook"), " sends alerts to Slack."];
    return note("No alerts. A query is watched for drift from its 100th clicked search. ", webhook);
  }
  if (!alerts.length) return note("No alerts in this time range.");
  const row = (alert) => {
    const heading = h("h3", null, alert.query && [link("query", alert.query), " "], tag(KINDS[alert.kind], "bad"));
    return [box("heading", heading, soft(when(alert.time))), alert.detail ?? moves(alert)];
  };
  const more = alerts.length > LISTED && note("Choose an earlier time range for the alerts before these.");
  return [rows(alerts.slice(0, LISTED), row), more];
}

function topQueries(top, server) {
  if (!top.length) return whyNoQueries();
  const needed = `That takes at least ${server.min_query_sessions} clicked searches of one query.`;
  return [
    top.every(({ goals }) => !goals.length) && note(`None has goals yet. ${needed}`),
    rows(top.slice(0, LISTED), queryRow),
    top.length < LISTED && note("Queries that only one person has clicked on are not kept."),
    h("p", null, pageLink("query", "All queries")),
  ];
}

function sessionsOf(sessions) {
  if (!sessions.length) return note("Sessions that have clicked in the last hour are listed here.");
  return box(
    "legend",
    sessions.slice(0, 6).map((id) => link("session", id)),
  );
}
