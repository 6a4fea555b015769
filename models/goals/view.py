"""A query's published goals, which are all that serving needs to know of it."""

from collections.abc import Iterable, Set
from typing import Final

from msgspec import Struct, field
from msgspec.structs import replace

from models.events import Impression
from models.goals.results import SHOWN_OFTEN, ResultTable, Usage
from models.keys import record_id
from models.records import Basis, Goal, GoalUpdate
from models.text.terms import ENGLISH
from models.text.vectors import Vector, strongest, total, unit
from models.urls import without_tracking

# How much a session's click raises the log odds that the session has the clicked result's goal: about 12 times for a
# satisfied click, and 2 times for any other. The ranker and the order of groups both use these.
SATISFIED_LOG_ODDS: Final = 2.5
UNSATISFIED_LOG_ODDS: Final = 0.7
# More terms place more unseen results, and make the view larger to read on each request.
_CENTRE_TERMS: Final = 30


class GoalView(Struct, gc=False):
    app: str
    query: str
    version: int = 0
    time_ms: int = 0
    sessions: int = 0
    goals: list[Goal] = []
    centres: list[Vector] = []
    """Each goal's main terms, which place results that the query has not shown before."""
    unwanted: list[str] = []
    """Results that belong to no goal, though they have been shown often or were in a cluster."""
    text_changes: int = 0
    """`ResultTable.text_changes` as it was when the goals were last labelled."""
    usage: Usage = field(default_factory=Usage)
    renamed: dict[str, str] = {}
    """The labels that operators have set, by goal id."""
    hidden: list[str] = []
    """The ids of the goals that operators have hidden."""
    basis: Basis = "clicks"
    language: str = ENGLISH
    """The language that `centres` were read in."""
    spellings: dict[str, str] = {}
    """How the app encodes those of the query's URLs whose ids are encoded in another way."""
    merged: dict[str, str] = {}
    """The goals that operators have merged into others, with the ids of those others."""

    def note_spellings(self, shown: Impression, results: ResultTable) -> None:
        """Users look a goal's results up by the ids that they sent."""
        for name, sent in zip(shown.results, shown.as_sent or (), strict=False):
            is_new = name != sent and name not in self.spellings and name in results.by_id
            if is_new and (spelling := without_tracking(sent)) != name:
                kept = {known: text for known, text in self.spellings.items() if known in results.by_id}
                self.spellings = kept | {name: spelling}

    def edit(self, goal_id: str, label: str | None, hidden: bool | None) -> None:
        """Applies an operator's edit. None changes nothing, and an empty label restores the learned one."""
        current = {goal.id for goal in self.goals}
        renamed = self.renamed if label is None else {**self.renamed, goal_id: label}
        self.renamed = {name: text for name, text in renamed.items() if text and name in current}
        self.hidden = [
            name
            for name in sorted(current)
            if (hidden if name == goal_id and hidden is not None else name in self.hidden)
        ]
        self.version += 1

    def merge(self, goal_id: str, into: str | None) -> None:
        """Applies an operator's merge. With no `into`, the goals that were merged into this one are separated again."""
        targets = {goal.id: self.merged_into(goal.id) for goal in self.goals}
        for name, target in targets.copy().items():
            if target == goal_id:
                targets[name] = name if into is None else self.merged_into(into)
        self.merged = {name: target for name, target in targets.items() if name != target}
        self.version += 1

    def merged_into(self, goal_id: str) -> str:
        """The id under which a goal is published. A merge lasts as long as the goal that was merged into."""
        target = self.merged.get(goal_id)
        return target if target and any(goal.id == target for goal in self.goals) else goal_id

    def with_merges(self) -> "GoalView":
        if not self.merged:
            return self
        wholes = []
        for goal in (goal for goal in self.goals if self.merged_into(goal.id) == goal.id):
            rows = [n for n, part in enumerate(self.goals) if self.merged_into(part.id) == goal.id]
            parts = [self.goals[n] for n in rows]
            results = list(dict.fromkeys(name for part in parts for name in part.results))
            keywords = list(dict.fromkeys(word for part in (goal, *parts) for word in part.keywords))
            whole = Goal(goal.id, goal.label, keywords, round(sum(part.share for part in parts), 4), results)
            wholes.append((whole, centre_of(self.centres[n] for n in rows)))
        wholes.sort(key=lambda pair: -pair[0].share)
        return replace(self, goals=[goal for goal, _ in wholes], centres=[centre for _, centre in wholes], merged={})

    def label_of(self, goal: Goal) -> str:
        return self.renamed.get(goal.id, goal.label)

    def as_edited(self) -> "GoalView":
        """The view with operators' edits applied. Learning goes on with the unedited goals."""
        if self.merged:
            return self.with_merges().as_edited()
        if not (self.renamed or self.hidden):
            return self
        kept = [n for n, goal in enumerate(self.goals) if goal.id not in self.hidden]
        return replace(
            self,
            goals=[replace(self.goals[n], label=self.label_of(self.goals[n])) for n in kept],
            centres=[self.centres[n] for n in kept],
            unwanted=[*self.unwanted, *(name for g in self.goals if g.id in self.hidden for name in g.results)],
            renamed={},
        )

    def publish(self, goals: list[Goal], clustered: Set[int], results: ResultTable) -> None:
        """`clustered` has the slots that the goal method has placed anywhere."""
        self.goals = goals
        known = results.by_id
        vectors = results.vectors(self.query)
        self.language = results.language(self.query)
        self.centres = [centre_of(vectors[known[name].slot] for name in goal.results) for goal in goals]
        wanted = {name for goal in goals for name in goal.results}
        judged = (name for name, result in known.items() if result.shown >= SHOWN_OFTEN or result.slot in clustered)
        self.unwanted = [name for name in judged if name not in wanted]

    def goal_with_most(self, results: list[str]) -> str | None:
        """The id of the goal that holds most of these results, if any goal holds one."""
        best = None
        most = 0
        left = len(results)
        for goal in self.goals:
            if (held := sum(map(goal.results.__contains__, results))) > most:
                best = goal.id
                most = held
            if (left := left - held) <= most:
                break
        return best

    def update(self) -> GoalUpdate:
        update_id = record_id("goals", self.app, self.query, self.version)
        goals = self.as_edited().goals
        if spellings := self.spellings:
            goals = [replace(goal, results=[spellings.get(name, name) for name in goal.results]) for goal in goals]
        return GoalUpdate(update_id, self.app, self.time_ms, self.query, self.version, self.sessions, goals, self.basis)


def centre_of(vectors: Iterable[Vector]) -> Vector:
    return strongest(unit(total(vectors)), _CENTRE_TERMS)
