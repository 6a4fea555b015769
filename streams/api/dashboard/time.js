// Times in words, and the time range that the charts show. Every time is in the browser's zone.
import { changeSettings, setting } from "./api.js";
import { box, h } from "./dom.js";

export const MINUTE = 60000;
export const HOUR = 60 * MINUTE;
export const DAY = 24 * HOUR;

const RANGES = new Map([
  ["", { name: "All time", length: Infinity }],
  ["1h", { name: "Last hour", length: HOUR }],
  ["24h", { name: "Last 24 hours", length: DAY }],
  ["7d", { name: "Last 7 days", length: 7 * DAY }],
  ["30d", { name: "Last 30 days", length: 30 * DAY }],
  ["between", { name: "Between…" }],
]);

export const CLOCK = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
export const DATE = { month: "short", day: "numeric" };
export const ZONE = Intl.DateTimeFormat().resolvedOptions().timeZone;

export const format = (time, parts) => new Date(time).toLocaleString([], parts);
export const day = (time) => format(time, { year: "numeric", ...DATE });
export const timeOfDay = (time) => format(time, { ...CLOCK, second: "2-digit" });
export const when = (time) => format(time, { year: "numeric", ...DATE, ...CLOCK, timeZoneName: "short" });

export function span(from, to) {
  const parts = { year: "numeric", ...DATE, ...CLOCK, timeZoneName: "short" };
  return new Intl.DateTimeFormat([], parts).formatRange(from, Math.max(from, to));
}

// Traffic that stopped over a day ago is taken for a replayed log, whose own end stands for the present.
export const isLog = (latest, now) => now - latest > DAY;

// The chosen range, for data that runs from `first` to `last`.
export function chosenRange(first, last, now) {
  if (setting("range") === "between") {
    const from = Number(setting("from")) || first;
    return { from, to: Math.max(Number(setting("to")) || last, from) };
  }
  const { length } = RANGES.get(setting("range")) ?? RANGES.get("");
  if (length === Infinity) return { from: first, to: last };
  const to = isLog(last, now) ? last : Math.max(last, now);
  return { from: to - length, to };
}

export const isInRange = (time, { from, to }) => !setting("range") || (from <= time && time <= to);

export function rangePicker(changed) {
  function bound(name, label) {
    const time = Number(setting(name));
    const local = new Date(time - new Date(time).getTimezoneOffset() * MINUTE);
    const value = time && local.toJSON() ? local.toJSON().slice(0, 16) : "";
    function onchange({ target }) {
      changeSettings({ [name]: new Date(target.value).getTime() });
      changed();
    }
    return h("label", null, `${label} `, h("input", { type: "datetime-local", value, onchange }));
  }
  function onchange({ target }) {
    changeSettings({ range: target.value });
    bounds.hidden = target.value !== "between";
    changed();
  }
  const bounds = box("controls", bound("from", "From"), bound("to", "To"));
  bounds.hidden = setting("range") !== "between";
  const option = ([value, { name }]) => h("option", { value, selected: value === setting("range") }, name);
  return box("controls", h("select", { "aria-label": "Time range", onchange }, [...RANGES].map(option)), bounds);
}
