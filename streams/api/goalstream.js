// goalstream's browser tracker. It reports result lists, clicks, dwell and conversions, as docs/tracker.md describes.
// It is one plain script so that it needs no build step, and so that a site can serve a copy of it.
(() => {
  "use strict";
  const stub = window.goalstream;
  if (stub?.isLoaded) return;

  const script = document.currentScript;
  const settings = script.dataset;
  const endpoint = new URL(
    "v1/events?tracker",
    new URL(settings.server?.replace(/\/?$/, "/") ?? script.src, location.href),
  );
  if (settings.key) endpoint.searchParams.set("key", settings.key);

  const LIST = "[data-goalstream-query]";
  const RESULT = "[data-goalstream-result]";
  const HEADING = "[data-goalstream-title], h1, h2, h3, h4, h5, h6";
  const DIALOG = "dialog, [role=dialog], [aria-modal=true]";
  const SCAN_MS = 250;
  const SETTLE_MS = 500;
  const LOADING_MS = 5000;
  const DOUBLE_CLICK_MS = 1000;
  const OPENING_MS = 10_000;
  const CLOCK_FRESH_MS = 300_000;
  const CLOCK_JUMP_MS = 60_000;
  const REPLY_TIMEOUT_MS = 15_000;
  const OTHER_TAB_MS = 3000;
  const LONGEST_RETRY_MS = 30_000;
  const MAX_RESULTS = 1000;
  const MAX_REMEMBERED = 40;
  const MAX_QUEUED_EVENTS = 200;
  const MAX_QUEUED_CHARS = 500_000;
  // Requests that outlive their page share 64 KB, and the site may need some of that.
  const MAX_BATCH_BYTES = 30_000;

  const newId = () => Array.from(crypto.getRandomValues(new Uint32Array(3)), (part) => part.toString(36)).join("");
  // A time in the future means that the clock has been set back, so nothing is known of its age.
  const isOlder = (time, ms) => !(Math.abs(Date.now() - time) < ms);
  const isHidden = () => document.visibilityState === "hidden";
  const withoutFragment = (url) => url.split("#")[0];
  const pathOf = (url) => url.split(/[?#]/)[0];

  function hash(value) {
    let sum = 0x811c9dc5;
    for (const character of JSON.stringify(value)) sum = Math.imul(sum ^ character.codePointAt(0), 0x01000193);
    return (sum >>> 0).toString(36);
  }

  // Storage

  /** Keeps JSON values in one of the browser's storages, or in memory if that is refused or full. */
  function store(area) {
    const prefix = `goalstream.${hash([endpoint.origin, settings.app ?? settings.key])}.`;
    const memory = new Map();
    function attempt(use) {
      try {
        return use(window[area]) ?? true;
      } catch {
        return false;
      }
    }
    return {
      get(name) {
        const text = memory.get(name) ?? attempt((storage) => storage.getItem(prefix + name));
        return typeof text === "string" ? JSON.parse(text) : undefined;
      },
      set(name, value) {
        const text = JSON.stringify(value);
        memory.delete(name);
        if (!attempt((storage) => storage.setItem(prefix + name, text))) memory.set(name, text);
      },
      remove(name) {
        memory.delete(name);
        attempt((storage) => storage.removeItem(prefix + name));
      },
      names(start = "") {
        const keys = (attempt(Object.keys) || []).filter((key) => key.startsWith(prefix));
        const names = new Set([...keys.map((key) => key.slice(prefix.length)), ...memory.keys()]);
        return [...names].filter((name) => name.startsWith(start));
      },
      /** Keeps a value under its own `name`, and only the latest few of its kind. */
      keep(value) {
        this.set(value.name, value);
        for (const old of this.all(value.name.split(".")[0]).slice(0, -MAX_REMEMBERED)) this.remove(old.name);
        return value;
      },
      /** The values of one kind, oldest first. Each has a key of its own, so tabs cannot overwrite each other's. */
      all(kind) {
        const values = this.names(`${kind}.`).map((name) => this.get(name));
        return values.filter(Boolean).sort((one, other) => one.at - other.at);
      },
    };
  }

  const shared = store("localStorage");
  const tab = store("sessionStorage");

  // Consent and debugging

  const needsConsent = "consent" in settings;
  let isAllowed = !needsConsent;
  let isDebugging = "debug" in settings;

  // Consent that is withdrawn in another tab stops this one too, because that erases the shared storage.
  const isTracking = () => isAllowed && (!needsConsent || shared.get("consent"));

  function log(...parts) {
    if (isDebugging) console.info("goalstream:", ...parts);
  }

  /** Wraps whatever the page or the browser calls, so that no fault of the tracker's reaches the site. */
  function guarded(work) {
    return (...values) => {
      try {
        return isTracking() ? work(...values) : undefined;
      } catch (error) {
        log("failed:", error);
      }
    };
  }

  function consent(isGiven = true) {
    isAllowed = Boolean(isGiven);
    if (isAllowed) {
      if (needsConsent) shared.set("consent", true);
      start();
      return;
    }
    for (const area of [shared, tab]) area.names().forEach(area.remove);
    watched = new WeakMap();
    backgroundClicks = [];
  }

  // The queue

  const inFlight = new Set();
  let isAskingTime = false;
  let failures = 0;
  let retryTimer;
  let latestAt = 0;
  // This is constant until the user's clock is set, or the computer sleeps.
  const clockBase = () => Date.now() - performance.now();
  let knownClockBase = clockBase();

  /** The server's clock and session rules, as its latest reply gave them. Until then, its defaults stand in. */
  const server = () =>
    shared.get("server") ?? { session_timeout_s: 1800, satisfied_dwell_s: 30 };

  function send(event) {
    // Two events of one millisecond would lose their order.
    latestAt = isOlder(latestAt, SETTLE_MS) ? Date.now() : Math.max(Date.now(), latestAt + 1);
    const name = `event.${newId()}`;
    shared.set(name, { name, at: latestAt, event: { app: settings.app, user: settings.user, ...event } });
    let count = 0;
    let chars = 0;
    for (const entry of shared.all("event").reverse()) {
      count += 1;
      chars += JSON.stringify(entry).length;
      if (count > 1 && (count > MAX_QUEUED_EVENTS || chars > MAX_QUEUED_CHARS)) {
        shared.remove(entry.name);
        log("dropped, because the queue is full:", entry.event);
      }
    }
    flush();
  }

  const flush = guarded(() => {
    if (Math.abs(clockBase() - knownClockBase) > CLOCK_JUMP_MS) {
      knownClockBase = clockBase();
      shared.set("server", { ...server(), offsetMs: undefined });
    }
    const { offsetMs, at } = server();
    // A page that is going away has no time to ask, so it makes do with an old reading of the server's clock.
    const isStale = isOlder(at, CLOCK_FRESH_MS) && !isHidden() && !isUnloading;
    if (offsetMs === undefined || isStale) {
      if (!isAskingTime) post([]);
      return;
    }
    const batch = [];
    let bytes = 0;
    for (const entry of shared.all("event").filter(({ name }) => !inFlight.has(name))) {
      bytes += new Blob([JSON.stringify(entry.event)]).size;
      if (batch.length && bytes > MAX_BATCH_BYTES) break;
      // The server knows a repeat by its time, so that is corrected once, before the first attempt.
      if (entry.event.time === undefined) {
        entry.event.time = entry.at + offsetMs;
        shared.set(entry.name, entry);
      }
      batch.push(entry);
    }
    if (batch.length) post(batch);
  });

  /** Another tab has changed the queue. If that tab closes before it has a reply, this one must send what is left. */
  function onQueueChange() {
    // While the server is failing, a retry is already due.
    if (failures) return;
    clearTimeout(retryTimer);
    retryTimer = setTimeout(flush, OTHER_TAB_MS);
  }

  /** Posts queued events, and tries again later if they were not taken. An empty batch only asks for the time. */
  async function post(batch) {
    const events = batch.map(({ event }) => event);
    isAskingTime ||= !batch.length;
    for (const { name } of batch) inFlight.add(name);
    const failure = await deliver(events).catch((error) => error);
    isAskingTime &&= batch.length > 0;
    for (const { name } of batch) {
      inFlight.delete(name);
      if (!failure) shared.remove(name);
    }
    clearTimeout(retryTimer);
    if (failure) {
      log(`not sent (${failure.message}), and will be tried again:`, ...events);
      retryTimer = setTimeout(flush, Math.min(1000 * 2 ** failures, LONGEST_RETRY_MS) * (0.5 + Math.random() / 2));
      failures += 1;
    } else {
      failures = 0;
      flush();
    }
  }

  async function deliver(events) {
    // Half of an emoji is not valid text, and would spoil the whole batch.
    const body = JSON.stringify(events, (_, value) => value?.toWellFormed?.() ?? value);
    const keepalive = new Blob([body]).size < 2 * MAX_BATCH_BYTES;
    const sentAt = Date.now();
    const signal = AbortSignal.timeout?.(REPLY_TIMEOUT_MS);
    const response = await fetch(endpoint, { method: "POST", body, credentials: "omit", keepalive, signal });
    if (!response.ok) {
      const reason = `${response.status} ${await response.text()}`;
      // Only a fault of the body itself is sure to come again.
      if (!events.length || ![400, 413].includes(response.status)) throw new Error(reason);
      log(`refused (${reason}):`, ...events);
      return;
    }
    const reply = await response.json();
    if (isTracking()) noteServer(reply.tracker, sentAt);
    events.forEach((event, index) => {
      const refusal = reply.rejected?.find((one) => one.index === index);
      log(refusal ? `refused ${event.type} (${refusal.reason}):` : `sent ${event.type}:`, event);
    });
  }

  /** The server read its clock between the request and the reply. The offset moves only as far as that requires. */
  function noteServer(rules, sentAt) {
    const now = Date.now();
    const { time = now } = rules ?? {};
    const known = server();
    const offsetMs = Math.min(Math.max(known.offsetMs ?? 0, time - now), time - sentAt);
    shared.set("server", { ...known, ...rules, offsetMs, at: sentAt });
  }

  // The session

  // An event may be on its way as the session times out, so the tracker's timeout is a little shorter than the server's.
  const hasTimedOut = (time) => isOlder(time, server().session_timeout_s * 950);

  function session() {
    const stored = shared.get("session");
    const id = settings.session || (stored && !hasTimedOut(stored.at) ? stored.id : newId());
    shared.set("session", { id, at: Date.now() });
    return id;
  }

  // Reading the page

  const isShown = (element) =>
    element.checkVisibility?.({ visibilityProperty: true }) ?? element.getClientRects().length > 0;
  // An element with `display: contents` has no box of its own.
  const hasShownPart = (element) => isShown(element) || Array.from(element.children).some(isShown);
  const shownLists = () => Array.from(document.querySelectorAll(LIST)).filter(hasShownPart);

  /** Whether an overlay, such as a quick view, stands in front of a list. */
  function isCovered(list) {
    const { left, right, top, bottom } = list.getBoundingClientRect();
    const middle = (from, to, size) => (Math.max(from, 0) + Math.min(to, size)) / 2;
    const front = document.elementFromPoint(middle(left, right, innerWidth), middle(top, bottom, innerHeight));
    const dialogs = Array.from(document.querySelectorAll(DIALOG)).filter(isShown);
    return [front, ...dialogs].some((one) => one && !one.contains(list) && (one !== front || !list.contains(one)));
  }

  const isTitled = (link) =>
    Boolean(link.closest("[data-goalstream-title]") ?? link.querySelector(HEADING) ?? link.parentNode.matches(HEADING));
  const textOf = (text, most) =>
    Array.from(text?.trim().replace(/\s+/g, " ") ?? "")
      .slice(0, most)
      .join("") || undefined;

  function linksOf(row) {
    const around = row.closest("a[href]");
    const links = around ? [around] : Array.from(row.querySelectorAll("a[href]"));
    return links.filter((link) => !link.closest("[data-goalstream-ignore]"));
  }

  /** Whether a link stands for a button, or only enlarges a picture. */
  const isAction = (link) =>
    link.role === "button" || /^#?$|^javascript:|\.(jpe?g|png|webp|avif|gif)$/i.test(link.getAttribute("href"));

  /** The title's link. Failing that, one that the row has twice, as on a picture and a name, or else its first. */
  function mainLink(row) {
    const all = linksOf(row);
    const links = all.every(isAction) ? all : all.filter((link) => !isAction(link));
    const isRepeated = (link) => links.some((other) => other !== link && other.href === link.href);
    return links.find(isTitled) ?? links.find(isRepeated) ?? links[0];
  }

  /** Whether a link opens the result, as its title and its picture do, and "Save for later" does not. */
  function opensResult(link, main) {
    if (link.matches("[data-goalstream-link]") || link.href === main.href) return true;
    if (withoutFragment(main.href) === withoutFragment(location.href)) return false;
    // A picture's link often differs from the title's by a parameter that says which was clicked.
    const place = link.querySelector("img") || isTitled(link) ? pathOf : withoutFragment;
    return place(link.href) === place(main.href);
  }

  function describe(row) {
    const main = mainLink(row);
    const links = linksOf(row).filter((link) => opensResult(link, main));
    const titles = [
      row.querySelector("[data-goalstream-title]"),
      ...links.map((link) => link.querySelector(HEADING)),
      ...links.filter((link) => !link.querySelector("img")),
      row.querySelector(HEADING),
      ...links,
    ];
    return {
      id: row.dataset.goalstreamResult || undefined,
      url: main?.href,
      title:
        titles.map((element) => textOf(element?.textContent, 300)).find(Boolean) ??
        textOf(row.querySelector("img")?.alt, 300),
      snippet: textOf(row.querySelector("[data-goalstream-snippet]")?.textContent, 1000),
      domain: row.dataset.goalstreamDomain,
      engine_rank: Number(row.dataset.goalstreamEngineRank) || undefined,
    };
  }

  const resultId = (row) => row.dataset.goalstreamResult || mainLink(row)?.href;

  function parsed(text) {
    try {
      return JSON.parse(text);
    } catch {
      return text;
    }
  }

  /** A list as the user sees it now. `marks` are hashes of its results' ids, which are short enough to store. */
  function viewOf(list) {
    const data = list.dataset;
    const rows = Array.from(list.querySelectorAll(RESULT)).filter(
      (row) => row.closest(LIST) === list && hasShownPart(row) && resultId(row),
    );
    const search = {
      query: data.goalstreamQuery,
      sort: data.goalstreamSort || undefined,
      filters: parsed(data.goalstreamFilters),
    };
    const marks = rows.map((row) => hash(resultId(row)));
    const offset = Number(data.goalstreamOffset) || 0;
    return {
      list,
      rows,
      search,
      marks,
      offset,
      arm: data.goalstreamArm,
      content: marks.join(),
      signature: hash([search, offset, marks]),
    };
  }

  // Impressions

  /** For each list: the view that its results were `found` for, the signature last `seen`, and what was `reported`. */
  let watched = new WeakMap();
  let lastWatched;
  const [navigation] = performance.getEntriesByType("navigation");
  let scanTimer;

  const listName = (id) => `list.${id}`;
  const keepList = (id, more) => shared.keep({ name: listName(id), at: Date.now(), id, session: session(), ...more });

  function sendImpression(view, from) {
    const results = view.rows.slice(from, from + MAX_RESULTS).map(describe);
    const offset = view.offset + from;
    const marks = view.marks.slice(from, from + MAX_RESULTS);
    const list = keepList(newId(), { search: hash(view.search), offset, marks });
    reportSharedAbsence();
    send({ type: "impression", id: list.id, session: list.session, ...view.search, results, offset, arm: view.arm });
    return list;
  }

  /** The impressions that make up a view, in order. Results that have not been sent yet become a later page. */
  function report(view) {
    const [search, current] = [hash(view.search), session()];
    const known = shared
      .all("list")
      .filter((one) => one.search === search && one.session === current && !hasTimedOut(one.at));
    known.sort((one, other) => one.marks.length - other.marks.length);
    const pages = [];
    let covered = 0;
    const comesNext = ({ offset, marks }) =>
      offset === view.offset + covered &&
      (marks.length ? marks.every((mark, index) => mark === view.marks[covered + index]) : !view.marks.length);
    while (!pages.length || covered < view.marks.length) {
      pages.push(known.findLast(comesNext) ?? sendImpression(view, covered));
      covered += pages.at(-1).marks.length;
    }
    Object.assign(watched.get(view.list), { found: view, reported: { signature: view.signature, pages } });
    return pages;
  }

  /** The impression that the site's back end has logged for a list or a row, with the session that it was seen in. */
  function recorded(element) {
    const id = element.closest("[data-goalstream-impression]")?.dataset.goalstreamImpression;
    return id && (shared.get(listName(id)) ?? keepList(id));
  }

  /** Notes how a list looks now, and says whether it is ready to be reported. */
  function watch(view) {
    // A list that has been mounted again stands in for the one that it replaced.
    const state = watched.get(view.list) ?? {
      found: lastWatched?.found.list.isConnected ? undefined : lastWatched?.found,
    };
    const isBusy = Boolean(view.list.closest("[aria-busy=true]"));
    if (state.found?.content !== view.content || !view.content) state.found = view;
    if (state.seen !== view.signature || isBusy) state.since = Date.now();
    state.seen = view.signature;
    watched.set(view.list, state);
    lastWatched = state;
    // If the query has changed and the results have not, the new ones are probably still on their way.
    const isOutdated = state.found.signature !== view.signature;
    const hasSettled = isOlder(state.since, isOutdated || !view.content ? LOADING_MS : SETTLE_MS);
    // Somebody who acts on them a moment later has taken them for the new query's.
    return { ...state, hasSettled, isLoading: isBusy || (isOutdated && !isOlder(state.since, SETTLE_MS)) };
  }

  const scan = guarded(() => {
    const lists = shownLists();
    followVisit(lists);
    for (const view of lists.map(viewOf)) {
      if ([view.list, ...view.rows].map(recorded).some(Boolean) || isHidden()) continue;
      const { reported, hasSettled, isLoading } = watch(view);
      if (reported?.signature === view.signature) continue;
      if (hasSettled || (isUnloading && !isLoading)) report(view);
      else scanSoon();
    }
  });

  function scanSoon() {
    scanTimer ??= setTimeout(() => {
      scanTimer = undefined;
      scan();
    }, SCAN_MS);
  }

  /** The impression that shows a row. The server joins a click to it however long ago it was sent. */
  function impressionOf(row) {
    let view = viewOf(row.closest(LIST));
    const index = view.rows.indexOf(row);
    if (index < 0) return undefined;
    if (recorded(row)) return recorded(row);
    // While a list is loading, its results still belong to the query that they were found for.
    const { found, isLoading, reported } = watch(view);
    if (isLoading) view = { ...found, list: view.list, rows: view.rows };
    const pages = reported?.signature === view.signature ? reported.pages : report(view);
    return pages.findLast(({ offset }) => offset <= view.offset + index);
  }

  // Clicks and conversions

  const isClaimed = (click) => shared.get(click.name)?.isClaimed;
  const about = ({ session, impression, result }) => ({ session, impression, result });

  /** A result that opens behind has no dwell until it is read. */
  function sendClick(click, isInBackground) {
    send({ type: "click", ...about(click), dwell_s: isInBackground ? 0 : undefined });
  }

  /** Remembers that a result may be about to open, so that its page can find out which click it follows. */
  function noteClick(row, link, isSent) {
    const impression = impressionOf(row);
    if (!impression) return undefined;
    session();
    const url = link.href ?? mainLink(row)?.href ?? "";
    const others = Array.from(row.closest(LIST).querySelectorAll(RESULT)).filter((other) => other !== row);
    const paths = [location.href, ...others.map((other) => mainLink(other)?.href ?? "")].map(pathOf);
    return shared.keep({
      name: `click.${newId()}`,
      at: Date.now(),
      session: impression.session,
      impression: impression.id,
      result: resultId(row),
      url,
      hasOwnPath: !paths.includes(pathOf(url)),
      from: location.href,
      isSent,
    });
  }

  /** Whether an address is a result's page. That may gain a variant or a fragment, but not lose what tells it apart. */
  function isPageOf({ url, hasOwnPath, from }, address) {
    if (!url || url === from || url.endsWith("#") || pathOf(url) !== pathOf(address)) return false;
    const [wanted, given] = [new URL(url), new URL(address)];
    const route = ({ hash }) => pathOf(hash.slice(1));
    const hasParameters = [...wanted.searchParams].every(([name, value]) => given.searchParams.get(name) === value);
    return hasOwnPath || (hasParameters && (!wanted.hash || route(wanted) === route(given)));
  }

  function isRepeat(row, isInBackground) {
    const last = shared.all("click").findLast((click) => click.isSent);
    if (last?.result !== resultId(row)) return false;
    const visit = tab.get("visit");
    const isOwnVisit = visit?.click.name === last.name;
    if (isOwnVisit && visit.isOver) return false;
    // An impatient user clicks again while the result is still loading.
    return !isOlder(last.at, isOwnVisit && !visit.hasLeft && !isInBackground ? OPENING_MS : DOUBLE_CLICK_MS);
  }

  function onClick(event) {
    const link = event.target.closest?.("a[href], [data-goalstream-link]");
    const row = link && event.target.closest(RESULT);
    if (!row?.closest(LIST) || event.target.closest("[data-goalstream-ignore]")) return;
    if (!opensResult(link, mainLink(row))) return;
    // The browser does not say whether "Open link in new tab" was chosen, so the page that opens sends that click.
    if (event.type === "contextmenu") noteClick(row, link, false);
    if (event.type === "contextmenu" || event.button > 1) return;
    const isInBackground = event.button === 1 || event.ctrlKey || event.metaKey || event.shiftKey;
    const control = event.target.closest("button, input, select, label");
    if (control && control !== link && link.contains(control)) {
      // A control inside a link opens the result only if its own handler lets it.
      setTimeout(guarded(() => event.defaultPrevented || open(row, link, isInBackground)));
    } else {
      open(row, link, isInBackground);
    }
  }

  function open(row, link, isInBackground) {
    if (isRepeat(row, isInBackground)) return;
    endVisit();
    reportSharedAbsence();
    const click = noteClick(row, link, true);
    if (!click) return;
    sendClick(click, isInBackground);
    if (isInBackground) {
      tab.remove("visit");
      backgroundClicks.push(click);
    } else {
      tab.set("visit", { click, ms: 0, since: Date.now() });
    }
    scanSoon();
  }

  /** The latest click on a result, or else its row on this page, from its id or from any form of its URL. */
  function find(name) {
    const rows = Array.from(document.querySelectorAll(RESULT), (row) => ({
      result: resultId(row),
      url: mainLink(row)?.href ?? "",
    }));
    const known = [...rows, ...shared.all("click").filter(({ isSent }) => isSent)];
    const named = known.findLast(({ result }) => result === name);
    if (named || !/^(https?:|\.{0,2}\/)/.test(name)) return named ?? { result: name };
    const wanted = new URL(name, location.href).href;
    const found =
      known.findLast(({ url }) => url === wanted) ??
      known.findLast((one) => isPageOf(one, wanted) || [withoutFragment(one.url), pathOf(one.url)].includes(wanted));
    return found ?? { result: wanted };
  }

  /** A conversion names the list whose click led to it, so that it counts for no other search. */
  function convert(name, { action, value } = {}) {
    const visit = tab.get("visit");
    const isShowing = visit && (isPageOf(visit.click, location.href) || (visit.isOverlay && !visit.isOver));
    const isOfVisit = name === undefined || name === null ? isShowing : String(name) === visit?.click.result;
    const found = isOfVisit ? visit.click : find(String(name ?? location.href));
    const origin = { session: session(), result: found.result, ...(!hasTimedOut(found.at) && about(found)) };
    send({ type: "conversion", ...origin, action, value });
  }

  // Dwell. A tab's `visit` is the time that it spends on a result, over however many pages, while it is not hidden.

  /** Clicks on this page that opened a tab behind it, and have no dwell yet. */
  let backgroundClicks = [];
  let hiddenAt;
  let isUnloading = false;
  let dwellTimer;
  let absenceTimer;

  function sendDwell(click, ms) {
    session();
    send({ type: "dwell", ...about(click), dwell_s: Math.round(ms) / 1000 });
  }

  /** The page that claims a click times it. Firefox can restore the list's page with the visit as that page left it. */
  function currentVisit() {
    const visit = tab.get("visit");
    if (!visit?.hasLeft || visit.isOver) return undefined;
    return visit.click.isClaimed || !isClaimed(visit.click) ? visit : undefined;
  }

  /** Adds the running time to the visit, and sets whether the time runs on. */
  function timeVisit(isRunning) {
    const visit = currentVisit();
    clearTimeout(dwellTimer);
    if (!visit) return;
    const ms = visit.ms + (visit.since ? Math.max(Date.now() - visit.since, 0) : 0);
    tab.set("visit", { ...visit, ms, since: isRunning ? Date.now() : undefined });
    // A browser can be killed without notice, so a visit is also reported as soon as it is long enough to satisfy.
    const leftMs = server().satisfied_dwell_s * 1000 - ms;
    if (isRunning && leftMs > 0) dwellTimer = setTimeout(guarded(reportVisit), leftMs + SETTLE_MS, true);
  }

  function reportVisit(isRunning, isOver = false) {
    timeVisit(isRunning);
    const visit = currentVisit();
    if (!visit) return;
    // The moment that it takes to go Back is not worth a second report.
    const isNews = visit.ms > (visit.reportedMs ? visit.reportedMs + SCAN_MS : 0);
    tab.set("visit", { ...visit, isOver, reportedMs: isNews ? visit.ms : visit.reportedMs });
    if (isNews) sendDwell(visit.click, visit.ms);
  }

  const endVisit = () => reportVisit(false, true);

  /** The tab has left the list for the result, unless the result turns out to have opened in another tab. */
  function leaveList() {
    const visit = tab.get("visit");
    if (visit && !visit.hasLeft && !isClaimed(visit.click)) tab.set("visit", { ...visit, hasLeft: true });
  }

  /** A visit lasts until the tab shows a list again. Related items on the result's own page do not end it. */
  function followVisit(lists) {
    const visit = tab.get("visit");
    if (!visit || isUnloading) return;
    const isOnResult = isPageOf(visit.click, location.href);
    const mayBeOverlay = visit.hasLeft ? visit.isOverlay && !visit.isOver : !isOlder(visit.click.at, OPENING_MS);
    if (mayBeOverlay && !isOnResult && !isHidden() && lists.some(isCovered)) {
      tab.set("visit", { ...visit, hasLeft: true, isOverlay: true });
      // An overlay can fade away with no further change to the page.
      scanSoon();
    } else if (lists.length && !isOnResult) {
      endVisit();
    } else if (!visit.hasLeft) {
      leaveList();
    } else if (visit.isOver && isOnResult) {
      // The user has gone Back, and then Forward.
      resumeVisit({ ...visit, isOver: false });
    }
  }

  function resumeVisit(visit) {
    tab.set("visit", { ...visit, since: undefined });
    timeVisit(!isHidden());
  }

  /** If a click has opened this page, in whichever tab, its dwell is measured here from now on. */
  function claimClick() {
    if (navigation?.type !== "navigate") return;
    const url = withoutFragment(navigation.name);
    const waiting = shared
      .all("click")
      .filter(({ at, isClaimed, isSent }) => !isClaimed && !(isSent ? hasTimedOut(at) : isOlder(at, 3 * OPENING_MS)));
    const mayRedirect = ({ at, from, isSent }) =>
      isSent && !isOlder(at, OPENING_MS) && withoutFragment(from) === document.referrer;
    const click =
      waiting.findLast((one) => withoutFragment(one.url) === url) ??
      (navigation.redirectCount ? waiting.find(mayRedirect) : undefined);
    if (!click || withoutFragment(click.from) === url) return;
    shared.keep({ ...click, isClaimed: true, isSent: true });
    if (!click.isSent) sendClick(click, isHidden());
    resumeVisit({ click: { ...click, url: location.href, isClaimed: true }, ms: 0, hasLeft: true });
  }

  /** A result without the tracker cannot time itself in another tab. It gets the time that this tab was hidden. */
  function reportAbsence(ms) {
    const visit = tab.get("visit");
    if (visit && !visit.hasLeft && hiddenAt - visit.click.at < OPENING_MS) {
      tab.remove("visit");
      if (!isClaimed(visit.click)) sendDwell(visit.click, ms);
      return;
    }
    // Tabs are usually read in the order that they were opened.
    const [first, ...others] = backgroundClicks.filter((click) => !isClaimed(click));
    if (first) sendDwell(first, ms);
    backgroundClicks = others.map((click) => ({ ...click, sharedMs: Math.max(click.sharedMs ?? 0, ms) }));
  }

  /** The user moves on. Tabs that have had no absence of their own were read during an earlier one, if at all. */
  function reportSharedAbsence() {
    for (const click of backgroundClicks) {
      if (click.sharedMs && !isClaimed(click)) sendDwell(click, click.sharedMs);
    }
    backgroundClicks = backgroundClicks.filter((click) => !click.sharedMs);
  }

  /** The user may never come back to this tab, so an absence that is long enough for all of its results is reported. */
  function reportLongAbsence() {
    const ms = (Date.now() - hiddenAt) / backgroundClicks.length;
    for (const click of backgroundClicks) {
      if (!isClaimed(click)) sendDwell(click, ms);
    }
  }

  function onVisibilityChange() {
    if (isUnloading) return;
    clearTimeout(absenceTimer);
    reportVisit(!isHidden());
    if (isHidden()) {
      hiddenAt = Date.now();
      const enoughMs = backgroundClicks.length * server().satisfied_dwell_s * 1000 + SCAN_MS;
      if (backgroundClicks.length) absenceTimer = setTimeout(guarded(reportLongAbsence), enoughMs);
    } else if (hiddenAt) {
      reportAbsence(Date.now() - hiddenAt);
      hiddenAt = undefined;
    }
    scan();
    flush();
  }

  function onPageHide() {
    isUnloading = true;
    hiddenAt = undefined;
    scan();
    // The time runs on, because the next page may have no tracker.
    reportVisit(true);
    clearTimeout(dwellTimer);
    clearTimeout(absenceTimer);
    leaveList();
    reportSharedAbsence();
    flush();
  }

  function onPageShow() {
    isUnloading = false;
    const visit = tab.get("visit");
    if (visit && isHidden()) resumeVisit(visit);
    scan();
    timeVisit(!isHidden());
    flush();
  }

  // Starting

  let isListening = false;

  const start = guarded(() => {
    if (document.prerendering) document.addEventListener("prerenderingchange", start, { once: true });
    else if (document.readyState === "loading") document.addEventListener("DOMContentLoaded", start, { once: true });
    else if (isListening) scan();
    else listen();
  });

  function listen() {
    isListening = true;
    for (const type of ["click", "auxclick", "contextmenu"]) addEventListener(type, guarded(onClick), true);
    // A ticked box can hide rows through CSS alone.
    for (const type of ["change", "popstate"]) addEventListener(type, scanSoon, true);
    addEventListener("pagehide", guarded(onPageHide));
    addEventListener("storage", ({ key, newValue }) => newValue && key.includes(".event.") && onQueueChange());
    const onRestored = guarded((event) => event.persisted && onPageShow());
    addEventListener("pageshow", onRestored);
    document.addEventListener("visibilitychange", guarded(onVisibilityChange));
    new MutationObserver(scanSoon).observe(document.documentElement, {
      subtree: true,
      childList: true,
      attributes: true,
    });
    // A session that the site names here also holds on its pages that name none.
    if (settings.session) session();
    claimClick();
    onPageShow();
  }

  window.goalstream = {
    isLoaded: true,
    get session() {
      return guarded(session)();
    },
    convert: guarded(convert),
    consent,
    debug(isOn = true) {
      isDebugging = isOn;
    },
  };
  const calls = stub?.calls ?? [];
  // The last word on consent comes first, so that a refusal is heard before anything is stored.
  const answer = calls.findLast(([name]) => name === "consent");
  if (answer) consent(...answer[1]);
  else start();
  for (const [name, values] of calls.filter(([name]) => name !== "consent")) window.goalstream[name]?.(...values);
})();
