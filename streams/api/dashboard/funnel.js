// The funnel from an app's records to its goals: what got through each step, and why the rest did not.
import { get } from "./api.js";
import { box, card, code, count, fill, h, note, rows, soft, tag, theirs } from "./dom.js";
import { when } from "./time.js";

export function funnelPage(main) {
  const [left, right] = [box("stack"), box("stack")];
  const about = note("What has become of this app's records. ", code("goalstream check"), " says the same of a log.");
  main.append(box("wide", h("h1", null, "Funnel"), about), left, right);

  return async () => {
    const { steps, problems } = await get("v1/funnel");
    const nothing = steps[0].entered ? "Nothing needs attention." : "No record has come for this app yet.";
    fill(left, card("From records to goals", rows(steps, stepRow)));
    fill(right, card("What to change", problems.length ? rows(problems, problemRow) : note(nothing)));
  };
}

const sentenceCase = (text) => text[0].toUpperCase() + text.slice(1);

function stepRow({ name, entered, passed, waiting, losses }) {
  const part = (size, kind) => size > 0 && h("span", { class: kind, style: `flex:${size}` });
  const lost = losses.map((loss) => part(loss.count, loss.is_problem ? "lost" : "usual"));
  const figures = h("span", null, h("b", null, count(passed)), soft(` of ${count(entered)}`));
  const lossRow = (loss) => box(loss.is_problem ? "soft warn" : "soft", `${count(loss.count)} `, theirs(loss.what));
  return [
    box("heading", h("h3", null, sentenceCase(name)), figures),
    h("div", { class: "bar", "aria-hidden": "true" }, part(passed, "passed"), part(waiting, "waiting"), lost),
    waiting > 0 && box("soft", `${count(waiting)} waiting, in open sessions or between stages`),
    losses.map(lossRow),
  ];
}

function problemRow({ what, count: number, advice, example, time }) {
  const place = Object.entries(example ?? {}).map(([name, value]) => `${name} ${value}`);
  const latest = [time && when(time), ...place].filter(Boolean).join(", ");
  return [
    box("heading", h("h3", null, theirs(sentenceCase(what))), tag(count(number), "warn")),
    h("p", null, advice),
    latest && note("Latest: ", theirs(latest)),
  ];
}
