// How goals and alerts are coloured and worded, on every page.
import { box, dot, h, percent, soft, tag, theirs } from "./dom.js";

const COLOURS = [
  "#2f74d0",
  "#e08a1e",
  "#2a9d6f",
  "#c44f8e",
  "#7b61c9",
  "#3aa6c0",
  "#a68a2c",
  "#d1584a",
  "#6b7a90",
  "#74a832",
];
const NOTABLE_MOVE = 0.08;

export const KINDS = { shift: "shift", new_goal: "new goal", goal_gone: "goal gone", data_quality: "data quality" };

// Colours go by id, so that a goal keeps its own when shares change places. Retired goals get the next ones.
export function colourOf(id, goals, retired = []) {
  const ids = [...goals.map((goal) => goal.id).sort(), ...retired];
  return COLOURS[ids.indexOf(id) % COLOURS.length];
}

export function basisInWords(basis, goalCount) {
  if (basis === "clicks" && goalCount === 1) {
    return "Clicks show one goal: nothing proves that users want different things.";
  }
  return {
    clicks: "Clicks prove these goals: users who want one of them pass over the results of the others.",
    clicked_text:
      "These are the clicked results, grouped by their text. The shares are real, but clicks have not proved " +
      "that the groups are separate goals.",
    text: "The query has too few clicks for goals, so its results are grouped by their text alone.",
    categories: "The results are grouped by trained categories.",
    none: "There are neither enough clicks nor enough text to group by.",
  }[basis];
}

export function problems(goal) {
  const words = {
    far_down: `first shown at ${Math.round(goal.first_rank)}`,
    unsatisfied: `only ${percent(goal.satisfaction)} satisfied`,
  };
  return goal.problems.map((problem) => [tag(words[problem], "warn"), " "]);
}

export function shareBar(goals) {
  if (!goals.length) return null;
  const part = (goal) => h("span", { style: `flex:${goal.share};background:${colourOf(goal.id, goals)}` });
  const name = (goal) => soft(dot(colourOf(goal.id, goals)), theirs(goal.label), ` ${percent(goal.share)}`);
  return [h("div", { class: "bar", "aria-hidden": "true" }, goals.map(part)), box("legend", goals.map(name))];
}

export function moves({ before, after }) {
  return after.map((goal, n) => {
    const change = h("b", null, `${percent(before[n].share)} → ${percent(goal.share)}`);
    const isNotable = Math.abs(goal.share - before[n].share) >= NOTABLE_MOVE;
    return isNotable && h("div", null, dot(colourOf(goal.id, after)), theirs(goal.label), ": ", change);
  });
}
