// A search page that uses the API as a real one would.
import { fill, h, percent, rows, soft } from "./dashboard/dom.js";

const find = (selector) => document.querySelector(selector);
const newId = () => `you-${crypto.getRandomValues(new Uint32Array(1))[0].toString(36)}`;
const corpus = await (await fetch("search.json")).json();
let session, impression, opened;

async function post(path, body) {
  const reply = await fetch(path, { method: "POST", body: JSON.stringify({ session, ...body }) });
  if (!reply.ok) throw new Error((await reply.json()).error);
  return reply.json();
}

async function search() {
  const query = find("select").value;
  const results = corpus[query];
  const byUrl = new Map(results.map((result) => [result.url, result]));
  const [ranked, grouped] = await Promise.all([post("v1/rerank", { query, results, time: Date.now() }), post("v1/group", { query, results })]);
  const shown = ranked.results.map(({ id, engine_rank }) => ({ ...byUrl.get(id), engine_rank }));
  impression = newId();
  await post("v1/events", { type: "impression", id: impression, time: Date.now(), query, results: shown, arm: ranked.arm });

  const title = (result) => h("button", { class: "link", onclick: () => open(result) }, result.title);
  const move = (rise) => rise !== 0 && h("span", { class: `number ${rise > 0 ? "good" : "bad"}` }, ` ${rise > 0 ? "▲" : "▼"} ${Math.abs(rise)}`);
  fill(find("#ranked"), rows(shown, (result) => [title(result), move(result.engine_rank - 1 - shown.indexOf(result)), h("div", { class: "soft" }, result.snippet)]));
  const groups = [...grouped.groups, { label: "Other", results: grouped.other }].filter((group) => group.results.length);
  const heading = ({ label, share }) => h("h3", null, label, " ", share && soft(`${percent(share)} of users`));
  fill(find("#grouped"), groups.map((group) => h("div", null, heading(group), group.results.map((url) => h("div", null, title(byUrl.get(url)))))));
}

function open(result) {
  opened = result;
  find("#title").textContent = result.title;
  find("#snippet").textContent = result.snippet;
  find("dialog").returnValue = "";
  find("dialog").showModal();
}

async function comeBack() {
  await post("v1/events", { type: "click", impression, time: Date.now(), result: opened.url, dwell_s: find("dialog").returnValue ? 60 : 3 });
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

find("select").append(...Object.keys(corpus).map((query) => h("option", { selected: query === "jaguar" && "" }, query)));
find("select").addEventListener("change", reporting(search));
find("dialog").addEventListener("close", reporting(comeBack));
find("#again").addEventListener("click", reporting(startSession));
reporting(startSession)();
