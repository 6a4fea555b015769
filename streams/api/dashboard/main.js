// Shows the page that the address names, and keeps it fresh.
import { changeSettings, chosenApp, get, key, setting } from "./api.js";
import { card, code, fill, form, h, note } from "./dom.js";
import { funnelPage } from "./funnel.js";
import { overviewPage } from "./overview.js";
import { queriesPage } from "./queries.js";
import { queryPage } from "./query.js";
import { rankerPage } from "./ranker.js";
import { sessionPage } from "./session.js";
import { tryPage } from "./try.js";

// Each page adds its elements, and returns the function that brings them up to date.
const PAGES = new Map([
  ["query", (main, context) => (context.name ? queryPage : queriesPage)(main, context)],
  ["try", tryPage],
  ["session", sessionPage],
  ["ranker", rankerPage],
  ["funnel", funnelPage],
]);
const REFRESH_MS = 2000;
const REFUSALS = {
  401: "The server does not know that key. Paste only the secret, without its role or apps, or ask for a new one.",
  403: "That key can only send events. Use a read or admin key.",
};

const main = document.querySelector("main");
const problem = document.querySelector("#problem");
const healthTag = document.querySelector("#health");
const apps = document.querySelector("#apps select");
const signOut = document.querySelector("#sign-out");
let showing;

function open() {
  const [path, search] = location.hash.slice(2).split("?");
  const name = new URLSearchParams(search).get("name") ?? "";
  main.replaceChildren();
  for (const item of document.querySelectorAll("nav a")) {
    item.ariaCurrent = item.hash === `#/${path}` ? "page" : null;
  }
  const update = (PAGES.get(path) ?? overviewPage)(main, { name, refresh: () => refresh(update) });
  showing = update;
  document.title = `${main.querySelector("h1").textContent} · goalstream`;
  keepFresh(update);
}

async function keepFresh(update) {
  for (let isFirst = true; showing === update; isFirst = false) {
    if (isFirst || !document.hidden) await refresh(update);
    await new Promise((resume) => setTimeout(resume, REFRESH_MS));
  }
}

async function refresh(update) {
  let health;
  try {
    health = await get("healthz");
    showHealth(health.status);
    const server = await get("v1/context");
    if (showing !== update) return;
    showApps(server);
    await update({ ...server, health });
    showProblem(healthProblem(health));
  } catch (error) {
    if (showing !== update) return;
    if (error.status in REFUSALS) return askForKey(error.status);
    if (!health) showHealth("no answer");
    showProblem(`What is shown may be out of date: ${error.message}. Trying again.`);
  }
}

function healthProblem({ status, error }) {
  if (status === "failing") return `Events cannot be stored${error ? `: ${error}` : ". The server's log says why"}.`;
  if (status !== "stalled") return null;
  const advice = ["Check that the workers are running; ", code("goalstream status"), " shows which task is stuck."];
  return ["The pipeline has stalled, so these figures are not moving. ", advice];
}

function showProblem(text) {
  fill(problem, text);
  problem.hidden = !text;
}

function showHealth(status) {
  fill(healthTag, status === "ok" ? "healthy" : status);
  healthTag.className = `tag ${status === "ok" ? "good" : "bad"}`;
}

function showApps({ apps: names, is_held }) {
  const isAllowed = !is_held || names.includes(chosenApp());
  const isEmptyDefault = !setting("app") && names.length > 0 && !names.includes("default");
  if (!isAllowed || isEmptyDefault) changeSettings({ app: names[0] });
  const all = [...new Set([...names, chosenApp()])];
  apps.parentElement.hidden = all.length === 1 && chosenApp() === "default";
  fill(
    apps,
    all.map((name) => h("option", { value: name, selected: name === chosenApp() }, name)),
  );
  signOut.hidden = !key.get();
}

function askForKey(status) {
  const attributes = { type: "password", "aria-label": "Key", placeholder: "Key", autocomplete: "current-password" };
  const input = h("input", { ...attributes, required: true });
  function submit() {
    key.set(input.value.trim());
    open();
  }
  const refusal = key.get() && h("p", { class: "bad", role: "alert" }, REFUSALS[status]);
  const advice = note("Give a read or admin key, from whoever runs the server. It is kept until this tab closes.");
  const entry = form(submit, input, h("button", { class: "primary" }, "Sign in"));
  key.clear();
  showing = undefined;
  showProblem(null);
  signOut.hidden = true;
  apps.parentElement.hidden = true;
  apps.replaceChildren();
  document.title = "goalstream";
  main.replaceChildren(card("This server needs a key", advice, refusal, entry));
  input.focus();
}

apps.addEventListener("change", () => {
  changeSettings({ app: apps.value });
  open();
});
signOut.addEventListener("click", () => {
  key.clear();
  askForKey();
});
addEventListener("hashchange", () => {
  open();
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
});
open();
