import { fetched, get } from "./api.js";
import { chartBox, draw } from "./chart.js";
import { card, colourOf, count, dot, empty, fill, finder, h, link, percent, rows, soft, tag } from "./dom.js";
import { KINDS, problems } from "./goals.js";

export function queryPage(main, query) {
  const total = h("span", { class: "soft" });
  const goals = h("div", { class: "wide cards" });
  main.append(h("div", { class: "wide heading" }, h("h1", null, query || "Query", " ", total), finder("query", "Find a query", query)));
  if (!query) {
    main.append(goals);
    return async () => {
      const { top } = await get("v1/overview");
      fill(goals, card("Choose a query", empty("Type one above, to see what its users want."), rows(top.slice(0, 10), (one) => link("query", one.query))));
    };
  }
  const [shares, satisfaction] = ["Each goal's share", "Each goal's satisfaction"].map((name) => chartBox(`${name} over time; the CSV has the figures`));
  const heading = h("div", { class: "heading" }, h("h2", null, "Shares over time"), h("button", { class: "link", onclick: () => download(query) }, "Download CSV"));
  const charts = [h("section", { class: "card wide", hidden: "" }, heading, shares, empty("The goals below give long-run shares, which follow a change more slowly.")), h("div", { class: "wide", hidden: "" }, card("Sessions with a satisfied click", satisfaction))];
  main.append(charts[0], goals, charts[1]);

  return async () => {
    const [detail, history] = await Promise.all([get("v1/query", { query }), get("v1/history", { query })]);
    total.textContent = `${count(detail.sessions)} clicked sessions`;
    fill(goals, detail.goals.length ? detail.goals.map((goal) => goalCard(goal, detail.goals)) : noGoals());
    for (const one of charts) one.hidden = !history.periods.length;
    const marks = history.alerts.map(({ time, kind }) => ({ time, text: KINDS[kind] }));
    // A period of a few sessions is only noise, unless there is nothing else.
    const solid = history.periods.filter((period, n, all) => period.sessions >= (n === all.length - 1 ? Math.max(20, all[n - 1]?.sessions / 3) : 20));
    const lines = (name, missing) =>
      detail.goals.filter((goal) => !goal.hidden).map((goal) => ({
        name: goal.label,
        colour: colourOf(goal.id, detail.goals),
        points: (solid.length > 2 ? solid : history.periods).map((period) => [period.end, period.goals.find(({ id }) => id === goal.id)?.[name] ?? missing]),
      }));
    draw(shares, lines("share", 0), { marks, shares: true });
    draw(satisfaction, lines("satisfaction", null), { marks, shares: true });
  };
}

const noGoals = () => card("No goals yet", empty("A query needs 8 clicked searches whose sessions have closed. Check its spelling and the app, or pick one from the ", h("a", { href: "#/" }, "overview"), "."));

function goalCard(goal, goals) {
  const facts = [goal.satisfaction !== null && `${percent(goal.satisfaction)} satisfied`, goal.first_rank && `first shown at ${goal.first_rank}`, goal.id];
  return h("section", { class: "card" },
    h("div", { class: "heading" }, h("h3", null, dot(colourOf(goal.id, goals)), goal.label), h("b", null, percent(goal.share))),
    h("p", { class: "soft" }, facts.filter(Boolean).join(" · ")),
    h("p", null, goal.hidden && [tag("hidden"), " "], problems(goal), soft(goal.keywords.join(", "))),
    rows(goal.results.slice(0, 8), result),
    goal.results.length > 8 && soft(`and ${goal.results.length - 8} more`));
}

function result({ id, title }) {
  const name = title || id;
  return [/^https?:\/\//i.test(id) ? h("a", { href: id, rel: "noopener noreferrer", target: "_blank" }, name) : name, title && h("div", { class: "soft" }, id)];
}

// A plain link could not carry the key.
async function download(query) {
  const href = URL.createObjectURL(await (await fetched("v1/history.csv", { query })).blob());
  h("a", { href, download: "history.csv" }).click();
  URL.revokeObjectURL(href);
}
