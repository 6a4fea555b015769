// A search page that uses the API as a real one would.
import { box, button, fill, h, percent, rows, soft } from "./dashboard/dom.js";
import { move } from "./dashboard/ranking.js";

const find = (selector) => document.querySelector(selector);
const newId = () => `you-${crypto.getRandomValues(new Uint32Array(1))[0].toString(36)}`;
const corpus = await (await fetch("search.json")).json();
let session;
let impression;
let opened;

async function post(path, body) {
  const reply = await fetch(path, { method: "POST", body: JSON.stringify({ session, ...body }) });
  if (!reply.ok) throw new Error((await reply.json()).error);
  return reply.json();
}

async function search() {
  const query = find("select").value;
  const results = corpus[query];
  const byUrl = new Map(results.map((result) => [result.url, result]));
  const [ranked, grouped] = await Promise.all([
    post("v1/rerank", { query, results, time: Date.now() }),
    post("v1/group", { query, results }),
  ]);
  const shown = ranked.results.map(({ id, engine_rank }) => ({ ...byUrl.get(id), engine_rank }));
  impression = newId();
  const event = { type: "impression", id: impression, time: Date.now(), query, results: shown, arm: ranked.arm };
  await post("v1/events", event);

  const title = (result) => button(result.title, () => open(result), { class: "link" });
  const rise = (result) => result.engine_rank - 1 - shown.indexOf(result);
  fill(
    find("#ranked"),
    rows(shown, (result) => [title(result), " ", move(rise(result)), box("soft", result.snippet)]),
  );
  const groups = [...grouped.groups, { label: "Other", results: grouped.other }];
  const group = ({ label, share, results: urls }) => {
    const heading = h("h3", null, label, " ", share && soft(`${percent(share)} of users`));
    return (
      urls.length > 0 &&
      h(
        "div",
        null,
        heading,
        urls.map((url) => h("div", null, title(byUrl.get(url)))),
      )
    );
  };
  fill(find("#grouped"), groups.map(group));
}

function open(result) {
  opened = result;
  find("#title").textContent = result.title;
  find("#snippet").textContent = result.snippet;
  find("dialog").returnValue = "";
  find("dialog").showModal();
}

async function comeBack() {
  const dwell_s = find("dialog").returnValue ? 60 : 3;
  await post("v1/events", { type: "click", impression, time: Date.now(), result: opened.url, dwell_s });
  await search();
}

async function startSession() {
  session = newId();
  find("#inspect").href = `./#/session?name=${session}`;
  await search();
}

const reporting = (work) => async () => {
  const error = await work().catch((error) => error);
  find("#problem").hidden = !error;
  find("#problem").textContent = error ? `The demo did not answer: ${error.message}. Is it still running?` : "";
};

fill(
  find("select"),
  Object.keys(corpus).map((query) => h("option", { selected: query === "jaguar" }, query)),
);
find("select").addEventListener("change", reporting(search));
find("dialog").addEventListener("close", reporting(comeBack));
find("#again").addEventListener("click", reporting(startSession));
reporting(startSession)();
