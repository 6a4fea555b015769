// How goals and alerts are worded, on every page.
import { colourOf, dot, h, percent, soft, tag } from "./dom.js";

export const KINDS = { shift: "shift", new_goal: "new goal", goal_gone: "goal gone", data_quality: "data quality" };

export const problems = (goal) =>
  goal.problems.map((problem) => [
    tag(problem === "far_down" ? `first shown at ${Math.round(goal.first_rank)}` : `only ${percent(goal.satisfaction)} satisfied`, "warn"),
    " ",
  ]);

export function shareBar(goals) {
  const parts = goals.map((goal) => h("span", { style: `flex:${goal.share};background:${colourOf(goal.id, goals)}` }));
  const names = goals.map((goal) => soft(dot(colourOf(goal.id, goals)), `${goal.label} ${percent(goal.share)}`));
  return [h("div", { class: "bar", "aria-hidden": "true" }, parts), h("div", { class: "legend" }, names)];
}

export function moves({ before, after }) {
  const moved = after.map((goal, n) => ({ ...goal, was: before[n].share })).filter((goal) => Math.abs(goal.share - goal.was) >= 0.08);
  return moved.map((goal) => h("div", null, dot(colourOf(goal.id, after)), `${goal.label}: `, h("b", null, `${percent(goal.was)} → ${percent(goal.share)}`)));
}
