// Sends a results page's impressions, clicks and dwell to the server that this script came from.
(() => {
  "use strict";
  const script = document.currentScript;
  const endpoint = new URL("v1/events", script.src);
  if (script.dataset.key) endpoint.searchParams.set("key", script.dataset.key);
  const LIST = "[data-goalstream-query]";
  const RESULT = "[data-goalstream-result]";
  const MAX_BEACON_BYTES = 20000;
  const shown = new WeakMap();
  const memory = new Map();

  const newId = () => Array.from(crypto.getRandomValues(new Uint32Array(3)), (n) => n.toString(36)).join("");

  // Storage survives a visit to a result and back, but a browser may refuse it.
  function recall(key) {
    try {
      return JSON.parse(sessionStorage.getItem(`goalstream.${key}`));
    } catch {
      return memory.get(key) ?? null;
    }
  }

  function keep(key, value) {
    try {
      sessionStorage.setItem(`goalstream.${key}`, JSON.stringify(value));
    } catch {
      memory.set(key, value);
    }
    return value;
  }

  const session = script.dataset.session || recall("session") || keep("session", newId());

  function send(event) {
    const body = JSON.stringify({ session, app: script.dataset.app, time: Date.now(), ...event });
    // Requests that outlive the page share a small quota, which a long list would use up.
    fetch(endpoint, { method: "POST", body, credentials: "omit", keepalive: body.length < MAX_BEACON_BYTES }).catch(() => {});
  }

  // Cut by characters: half of an emoji is not valid text.
  const words = (element, most) => element && Array.from(element.textContent.trim().replace(/\s+/g, " ")).slice(0, most).join("");

  function describe(element) {
    const link = element.matches("a[href]") ? element : element.querySelector("a[href]");
    return {
      id: element.dataset.goalstreamResult || undefined,
      url: link?.href,
      title: words(element.querySelector("[data-goalstream-title]") ?? link, 300),
      snippet: words(element.querySelector("[data-goalstream-snippet]"), 1000),
      engine_rank: Number(element.dataset.goalstreamEngineRank) || undefined,
    };
  }

  function report(list) {
    const { goalstreamQuery: query, goalstreamOffset, goalstreamSort: sort, goalstreamFilters: filters, goalstreamArm: arm } = list.dataset;
    const results = Array.from(list.querySelectorAll(RESULT), describe).filter((result) => result.id || result.url);
    const signature = JSON.stringify([query, sort, filters, results.map((result) => result.id ?? result.url)]);
    if (shown.get(list)?.signature === signature) return;
    // Coming back from a result is the same search, not a new one.
    const last = recall("list");
    const cameBack = !shown.has(list) && performance.getEntriesByType("navigation")[0]?.type === "back_forward";
    const isSame = cameBack && last?.signature === signature;
    shown.set(list, isSame ? last : keep("list", { id: newId(), signature }));
    if (!isSame) send({ type: "impression", id: shown.get(list).id, query, results, offset: Number(goalstreamOffset) || 0, sort, filters, arm });
  }

  function onClick(event) {
    const element = event.button < 2 && event.target.closest?.("a[href]")?.closest(RESULT);
    const list = element && element.closest(LIST);
    if (!list) return;
    report(list);
    const { id, url } = describe(element);
    const click = { impression: shown.get(list).id, result: id ?? url };
    send({ type: "click", ...click });
    keep("away", { ...click, at: Date.now(), left: false });
  }

  // Dwell is the time from a click to the user's return. A tab opened in the background gives none until it is visited.
  function onLeave() {
    const away = recall("away");
    if (away) keep("away", { ...away, left: true });
  }

  function onReturn() {
    const away = recall("away");
    if (!away?.left) return;
    keep("away", null);
    send({ type: "dwell", impression: away.impression, result: away.result, dwell_s: Math.max(Date.now() - away.at, 0) / 1000 });
  }

  let timer;
  const scan = () => document.querySelectorAll(LIST).forEach(report);
  function start() {
    onReturn();
    scan();
    // Waiting for the page to settle passes over most lists that appear while the user is typing.
    new MutationObserver(() => {
      timer ??= setTimeout(() => ((timer = undefined), scan()), 500);
    }).observe(document.body, { subtree: true, childList: true, attributeFilter: ["data-goalstream-query"] });
  }

  addEventListener("click", onClick, true);
  addEventListener("auxclick", onClick, true);
  addEventListener("pagehide", onLeave);
  addEventListener("pageshow", onReturn);
  document.addEventListener("visibilitychange", () => (document.hidden ? onLeave() : onReturn()));
  if (document.readyState === "loading") document.addEventListener("DOMContentLoaded", start);
  else start();
  window.goalstream = { session, convert: (result) => send({ type: "conversion", result }) };
})();
