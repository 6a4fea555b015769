// Finding queries: the box with suggestions, and the page that lists them all.
import { get } from "./api.js";
import {
  address,
  box,
  button,
  count,
  counted,
  fill,
  form,
  h,
  link,
  note,
  pageLink,
  rows,
  soft,
  theirs,
} from "./dom.js";
import { shareBar } from "./goals.js";

const PAGE_SIZE = 25;
const SUGGESTIONS = 8;
const TYPING_PAUSE_MS = 200;
// A search reads the whole list of queries, so it is not repeated as often as other pages are.
const FRESH_MS = 15000;

export function queryRow({ query, sessions, goals }) {
  const heading = box(
    "heading",
    h("h3", null, link("query", query)),
    soft(counted(sessions, "clicked search", "clicked searches")),
  );
  return [heading, shareBar(goals)];
}

export const whyNoQueries = () =>
  note(
    "No query is listed. A query's text is kept only once two people have clicked on its results, and their ",
    "searches have closed. The ",
    pageLink("funnel", "funnel"),
    " shows how far the traffic has got.",
  );

function onPause(input, act) {
  let timer;
  input.addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(act, TYPING_PAUSE_MS);
  });
}

// A text box with a list of suggestions under it. `choose` is given the query that is picked.
export function queryBox(label, value, choose) {
  const list = h("ul", { id: "suggestions", class: "suggestions card", role: "listbox", hidden: true });
  const roles = { role: "combobox", "aria-controls": list.id, "aria-expanded": "false", "aria-label": label };
  const input = h("input", { type: "search", dir: "auto", autocomplete: "off", placeholder: label, value, ...roles });
  let found = [];
  let active = -1;

  function show(queries, selected = -1) {
    found = queries;
    active = selected;
    list.replaceChildren(...found.map(option));
    list.hidden = !found.length;
    input.ariaExpanded = String(found.length > 0);
    input.setAttribute("aria-activedescendant", active < 0 ? "" : `suggestion-${active}`);
  }

  function option({ query, sessions }, n) {
    const attributes = { id: `suggestion-${n}`, role: "option", "aria-selected": String(n === active) };
    return h("li", { ...attributes, onclick: () => pick(query) }, theirs(query), soft(count(sessions)));
  }

  function pick(query) {
    input.value = query;
    show([]);
    choose(query);
  }

  onPause(input, async () => {
    const search = input.value;
    // The page's own refresh reports a server that fails.
    const reply = await get("v1/queries", { search, limit: SUGGESTIONS }).catch(() => ({ queries: [] }));
    if (search === input.value && document.activeElement === input) show(reply.queries);
  });
  input.addEventListener("keydown", (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step && found.length) {
      event.preventDefault();
      show(found, (Math.max(active, step < 0 ? 0 : -1) + step + found.length) % found.length);
    } else if (event.key === "Enter" && active >= 0) {
      event.preventDefault();
      pick(found[active].query);
    } else if (event.key === "Enter" || event.key === "Escape") {
      show([]);
    }
  });
  input.addEventListener("blur", () => show([]));
  // Pressing on a suggestion would otherwise take the focus, and close the list before the click.
  list.addEventListener("mousedown", (event) => event.preventDefault());
  return { input, element: box("finder", input, list) };
}

export function queryFinder() {
  const open = (query) => (location.hash = address("query", query.trim()));
  const { input, element } = queryBox("Find a query", "", open);
  return form(() => open(input.value), element, h("button", null, "Open"));
}

export function queriesPage(main, { refresh }) {
  const label = "Find a query";
  const value = history.state?.search;
  const input = h("input", { type: "search", dir: "auto", "aria-label": label, placeholder: label, value });
  const results = h("section", { class: "card wide" });
  // The `after` of each page up to the one that is shown.
  let pages = history.state?.pages ?? [""];
  let asked = 0;
  let askedAt = 0;

  function turnTo(newPages) {
    pages = newPages;
    // Going back to this page finds it as it was left.
    history.replaceState({ search: input.value, pages }, "");
    askedAt = 0;
    refresh();
  }

  onPause(input, () => turnTo([""]));
  const open = () => (location.hash = address("query", input.value.trim()));
  main.append(box("wide heading", h("h1", null, "Queries"), form(open, input, h("button", null, "Open"))), results);

  return async () => {
    if (Date.now() - askedAt < FRESH_MS) return;
    const number = ++asked;
    const [search, shown] = [input.value, pages];
    const { queries, total, next } = await get("v1/queries", { search, limit: PAGE_SIZE, after: shown.at(-1) });
    if (number !== asked || shown !== pages) return;
    askedAt = total > PAGE_SIZE ? Date.now() : 0;
    if (!total) return fill(results, search.trim() ? note("No query has that text in it.") : whyNoQueries());
    const first = (shown.length - 1) * PAGE_SIZE;
    const place = `${count(first + 1)} to ${count(first + queries.length)} of ${count(total)}, busiest first`;
    const turns = [
      button("Previous", () => turnTo(shown.slice(0, -1)), { disabled: shown.length === 1 }),
      button("Next", () => turnTo([...shown, next]), { disabled: !next }),
    ];
    fill(results, box("heading", soft(place), box("controls", turns)), rows(queries, queryRow));
  };
}
