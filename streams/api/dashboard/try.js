// Tries a query: a result list beside its re-ranked and grouped forms. Nothing is logged or learned from it.
import { get, post } from "./api.js";
import { address, box, card, figure, fill, form, h, note, percent, soft, table, theirs } from "./dom.js";
import { basisInWords } from "./goals.js";
import { queryBox } from "./queries.js";
import { armInWords, rankingTable } from "./ranking.js";

const OWN_LIST = "A title on each line, or an id, a tab and a title; or the results as a JSON array";

export function tryPage(main, { name, refresh }) {
  const { input: query, element: finder } = queryBox("Query", name, submit);
  const session = h("input", { "aria-label": "As session", placeholder: "As session (optional)" });
  const ownList = h("textarea", { "aria-label": "Your own list", placeholder: OWN_LIST, rows: 5 });
  const lists = box("wide cards");
  let asked = { query: name, session: "", ownList: "" };

  function submit() {
    asked = { query: query.value.trim(), session: session.value.trim(), ownList: ownList.value.trim() };
    history.replaceState(null, "", address("try", asked.query));
    refresh();
  }

  const more = h("details", null, h("summary", null, "Give your own list"), ownList);
  const controls = form(submit, finder, session, h("button", { class: "primary" }, "Try"), more);
  const about = note("See what a search would be answered with. Nothing is logged, and nothing is learned from it.");
  main.append(box("wide", h("h1", null, "Try a query"), about), box("card wide", controls), lists);

  return async () => {
    const question = asked;
    const answer = await answerTo(question);
    if (question === asked) fill(lists, answer);
  };
}

async function answerTo({ query, session, ownList }) {
  if (!query && !ownList) return null;
  try {
    const results = ownList ? parseList(ownList) : (await get("v1/query", { query })).results;
    if (!results.length)
      return card("No list to try", note("No results are known for that query. Give your own list."));
    const body = { query, results, session: session || null };
    const replies = [post("v1/rerank", { ...body, explain: true }), post("v1/group", body)];
    const [ranked, grouped] = await Promise.all(replies);
    const titles = new Map(results.map((result) => [String(result.id ?? result.url), result.title]));
    const titleOf = (id) => titles.get(String(id)) || String(id);
    const why = armInWords(ranked);
    return [
      card(ownList ? "Your list" : "Its usual results", engineList(ranked.results, titleOf)),
      card("Re-ranked", why && note(why), rankingTable(ranked.results, titleOf)),
      card("Grouped", note(basisInWords(grouped.basis, grouped.groups.length)), groupList(grouped, titleOf)),
    ];
  } catch (error) {
    if (!(error instanceof SyntaxError) && error.status !== 400 && error.status !== 413) throw error;
    return card("That list cannot be used", h("p", { class: "bad" }, error.message));
  }
}

function parseList(text) {
  if (/^\[\s*[{\]]/.test(text)) return JSON.parse(text);
  const lines = text
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);
  return lines.map((line) => {
    const [id, title = id] = line.split("\t");
    return { id, title };
  });
}

function engineList(results, titleOf) {
  const inOrder = results.toSorted((a, b) => a.engine_rank - b.engine_rank);
  return table(
    ["Rank", "Result"],
    inOrder.map(({ id, engine_rank }) => [figure(engine_rank), theirs(titleOf(id))]),
  );
}

function groupList({ groups, other }, titleOf) {
  const all = [...groups, { label: "Other", results: other }].filter(({ results }) => results.length);
  return all.map(({ label, share, results }) => {
    const heading = h("h3", null, theirs(label), share && soft(` ${percent(share)} of users`));
    return box(
      "group",
      heading,
      results.map((id) => h("div", null, theirs(titleOf(id)))),
    );
  });
}
