// Shows the page that the address names, and keeps it fresh.
import { Refused, chosenApp, get } from "./api.js";
import { card, empty, fill, h } from "./dom.js";
import { overviewPage } from "./overview.js";
import { queryPage } from "./query.js";
import { rankerPage } from "./ranker.js";
import { sessionPage } from "./session.js";

const PAGES = new Map([["query", queryPage], ["session", sessionPage], ["ranker", rankerPage]]);
const REFRESH_MS = 2000;
const [main, problem, health, apps] = ["main", "#problem", "#health", "#apps select"].map((selector) => document.querySelector(selector));
let showing;

function open() {
  const [path, search] = location.hash.slice(2).split("?");
  for (const chart of main.querySelectorAll(".js-plotly-plot")) Plotly.purge(chart);
  main.replaceChildren();
  for (const item of document.querySelectorAll("nav a")) item.ariaCurrent = item.hash === `#/${path}` ? "page" : null;
  showing = (PAGES.get(path) ?? overviewPage)(main, new URLSearchParams(search).get("name") ?? "");
  document.title = `${main.querySelector("h1").textContent} · goalstream`;
  keepFresh(showing);
}

async function keepFresh(update) {
  for (let first = true; showing === update; first = false) {
    if (first || !document.hidden) await refresh(update);
    await new Promise((resume) => setTimeout(resume, REFRESH_MS));
  }
}

async function refresh(update) {
  try {
    const [state, listed] = await Promise.all([get("healthz"), get("v1/apps")]);
    showHealth(state.status);
    showApps(listed.apps);
    if (showing === update) await update(state);
    problem.hidden = true;
  } catch (error) {
    if (error instanceof Refused) return askForKey(error.message);
    showHealth("no answer");
    problem.textContent = `What is shown may be out of date: ${error.message}. Trying again.`;
    problem.hidden = false;
  }
}

function showHealth(status) {
  fill(health, status === "ok" ? "healthy" : status);
  health.className = `tag ${status === "ok" ? "good" : "bad"}`;
}

function showApps(names) {
  if (!chosenApp() && names.length && !names.includes("default")) chooseApp(names[0]);
  const chosen = chosenApp() || "default";
  const all = [...new Set([...names, chosen])];
  apps.parentElement.hidden = all.length === 1 && chosen === "default";
  fill(apps, all.map((name) => h("option", { value: name, selected: name === chosen && "" }, name)));
}

const chooseApp = (app) => history.replaceState(null, "", `?${new URLSearchParams({ app })}${location.hash}`);

function askForKey(reason) {
  const input = h("input", { type: "password", "aria-label": "Key", placeholder: "Key", required: "", autocomplete: "current-password" });
  function onsubmit(event) {
    event.preventDefault();
    sessionStorage.setItem("goalstream.key", input.value.trim());
    open();
  }
  const refusal = sessionStorage.getItem("goalstream.key") && h("p", { class: "bad", role: "alert" }, `Refused: ${reason}.`);
  showing = undefined;
  main.replaceChildren(card("This server needs a key", empty("Give a read or admin key. It is kept until this tab closes."), refusal, h("form", { onsubmit }, input, h("button", { class: "primary" }, "Open"))));
  input.focus();
}

apps.addEventListener("change", () => (chooseApp(apps.value), open()));
addEventListener("hashchange", () => (open(), main.focus({ preventScroll: true }), scrollTo(0, 0)));
open();
