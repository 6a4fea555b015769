"""Labels for goals: a short phrase from their results' text or fields, and the keywords behind it.

A phrase's score is the product of how much of its goal it names, how little of the other goals, and how well it reads.
The weights were set by reading the labels of the Best Buy, RankLens and AMBIENT queries.
tests/models/goals/test_labels.py shows what they are meant to give.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from textwrap import shorten
from typing import Final, NamedTuple

from models.keys import fold_case
from models.text.phrases import MAX_CHARS, Phrase, phrases
from models.text.terms import ENGLISH, commonplace_terms, is_unspaced, plain, terms, tokens
from models.text.vectors import FILLER, strongest
from models.urls import registrable_domain

# These words say what kind of thing something is, which is what a label should say first.
_KIND_WORDS: Final = """
actor actress aircraft airline album animal artist author band beer bird book brand camera car casino character church
city club college comics company county disease drink element episode festival film fish fruit game god goddess hotel
insect insurance island language magazine moon movie museum musical mythology newspaper novel opera park physicist
planet plant radio recipe resort restaurant river school ship singer software song species star team temperature theatre
town university weapon
"""
_KINDS: Final = frozenset(terms(_KIND_WORDS))
_KEYWORDS: Final = 8
# A phrase must be on results with this share of its goal's clicks. A query's only goal can do without one, so it needs
# more.
_MIN_NAMED: Final = 0.1
_MIN_NAMED_ALONE: Final = 0.5
_MIN_NAMED_BY_ONE: Final = 0.45
# A word that names under this part of what the goal's commonest word does could not win, so its phrases are not read.
_RIVAL_WORD: Final = 0.55
# A word's phrases are looked for in this many of the most clicked results that have it.
_RESULTS_READ: Final = 4
# A phrase in a title weighs 1.
_SNIPPET_WEIGHT: Final = 0.6
_FIELD_WEIGHT: Final = 0.7
# This is indexed by a phrase's number of words, in which the query's count as one.
_SCORE_BY_WORDS: Final = (0.0, 0.55, 0.97, 1.0, 0.7, 0.5)
# A phrase scores this many times more if it defines its subject or names a kind, and again if users search for it.
_BONUS: Final = 1.7
# A phrase that holds the query, such as "Bronx Zoo", is likely to be a name.
_WITH_QUERY: Final = 1.3
# An earlier label stays, and a second phrase joins one word, if it has this part of the best score.
_NEARLY_AS_GOOD: Final = 0.5
_TITLE_PARTS: Final = re.compile(r" (?:[-–—|:»]|--|::) ")


class GoalResult(NamedTuple):
    id: str
    title: str
    snippet: str
    clicks: float = 1.0
    values: tuple[str, ...] = ()
    """The strings among its fields, such as its genres or its brand."""


class GoalLabel(NamedTuple):
    label: str
    keywords: list[str]


Searched = Callable[[tuple[str, ...], str], bool]
"""Says whether a query with these terms often leads to the result with this id."""


class GoalText:
    """Which of a goal's results say what."""

    def __init__(self, results: Sequence[GoalResult], language: str) -> None:
        self.results = results
        # A result that nobody has clicked still counts for a little.
        clicks = sum(result.clicks + 0.1 for result in results)
        self._shares = [(result.clicks + 0.1) / clicks for result in results]
        self.in_text = _rows_by_term([(one.title, one.snippet) for one in results], language)
        self.rows_of = self.in_text
        if any(one.values for one in results):
            self.rows_of = _rows_by_term([(one.title, one.snippet, *one.values) for one in results], language)

    def rows(self, phrase: Iterable[str], rows_of: dict[str, set[int]] | None = None) -> set[int]:
        """The results that have all of these terms."""
        return set(range(len(self.results))).intersection(*[(rows_of or self.rows_of).get(term, ()) for term in phrase])

    def share(self, rows: Iterable[int]) -> float:
        return sum(map(self._shares.__getitem__, rows))


def _rows_by_term(texts: list[tuple[str, ...]], language: str) -> dict[str, set[int]]:
    rows: defaultdict[str, set[int]] = defaultdict(set)
    for row, parts in enumerate(texts):
        for term in chain.from_iterable([terms(part, language) for part in parts]):
            rows[term].add(row)
    return dict(rows)


class _Use(NamedTuple):
    """One occurrence of a phrase."""

    phrase: Phrase
    row: int
    weight: float


class Labeller:
    """Names the goals of one query. If they are `all_wanted` by its users, an only goal may be named by the query."""

    def __init__(
        self,
        query: str,
        goals: Sequence[Sequence[GoalResult]],
        language: str = ENGLISH,
        searched: Searched = lambda _terms, _id: False,
        all_wanted: bool = False,
    ) -> None:
        self._query = query
        self._query_terms = frozenset(terms(query, language))
        self._goals = [GoalText(results, language) for results in goals]
        self._language = language
        self._searched = searched
        self._is_alone = all_wanted and len(goals) == 1
        self._least_named = _MIN_NAMED_ALONE if self._is_alone else _MIN_NAMED

    def labels(self, earlier: Sequence[str] = (), settled: Sequence[GoalLabel | None] = ()) -> list[GoalLabel]:
        """A goal keeps its `settled` label, and its `earlier` one while that is nearly as good as the best."""
        names = list(settled) or [None] * len(self._goals)
        for number, goal in enumerate(self._goals):
            taken = {name.label.casefold() for name in names if name}
            names[number] = names[number] or self._name(goal, earlier[number] if earlier else "", taken)
        return list(filter(None, names))

    def _name(self, goal: GoalText, earlier: str, taken: set[str]) -> GoalLabel:
        shares = {term: goal.share(rows) for term, rows in goal.in_text.items()}
        own = {term: shares[term] for term in shares.keys() - self._query_terms - FILLER}
        telling = {term: own[term] * self._exclusiveness(goal, (term,)) for term in strongest(own, 2 * _KEYWORDS)}
        best = max(map(telling.__getitem__, telling.keys() - commonplace_terms(self._language)), default=0)
        least = max(self._least_named, _RIVAL_WORD * best)
        wanted = {term for term, share in shares.items() if share >= least}
        wanted.update(self._query_terms, terms(earlier, self._language))
        keywords = self._keywords(goal, telling)
        if self._is_alone:
            # Only titles can name an only goal better than its query does. Descriptions gave "wife" for "adultery".
            goal = GoalText([GoalResult(one.id, one.title, "", one.clicks) for one in goal.results], self._language)
        of_text = self._ranked(goal, self._uses_in_text(goal, wanted), taken)
        of_fields = self._ranked(goal, self._uses_in_fields(goal), taken)
        return GoalLabel(self._choose(of_text, of_fields, earlier) or self._fallback(goal, taken), keywords)

    def _uses_in_text(self, goal: GoalText, wanted: set[str]) -> Iterator[_Use]:
        language = self._language
        own = wanted.intersection(goal.in_text) - (frozenset() if self._is_alone else self._query_terms | FILLER)
        for row in sorted({row for term in own for row in sorted(goal.in_text[term])[:_RESULTS_READ]}):
            result = goal.results[row]
            for phrase in phrases(self._without_site(result), language, True, wanted):
                yield _Use(phrase, row, 1.0)
            for phrase in phrases(result.snippet, language, False, wanted):
                if len(phrase.terms) > 1 or phrase.terms[0] not in commonplace_terms(language):
                    yield _Use(phrase, row, _SNIPPET_WEIGHT)

    def _uses_in_fields(self, goal: GoalText) -> Iterator[_Use]:
        for row, result in enumerate(goal.results):
            for value in result.values:
                yield _Use(Phrase(terms(value, self._language), value), row, _FIELD_WEIGHT)

    def _ranked(self, goal: GoalText, uses: Iterable[_Use], taken: set[str]) -> list[tuple[float, str]]:
        """Each phrase that could be the goal's label, with its score, best first."""
        by_phrase: defaultdict[tuple[str, ...], list[_Use]] = defaultdict(list)
        for use in uses:
            by_phrase[use.phrase.terms].append(use)
        scored = [(score, _spelling(some)) for some in by_phrase.values() if (score := self._score(goal, some))]
        return sorted((one for one in scored if one[1].casefold() not in taken), reverse=True)

    def _score(self, goal: GoalText, uses: list[_Use]) -> float:
        phrase = uses[0].phrase.terms
        own = [term for term in phrase if term not in self._query_terms]
        if self._is_alone:
            # "Call of Duty" would be a poor name for the only goal of "black ops".
            is_apt = all(term in phrase or 0 not in goal.in_text.get(term, ()) for term in self._query_terms)
        else:
            is_apt = not FILLER.issuperset(own)
        having = goal.rows(phrase, goal.in_text if uses[0].weight != _FIELD_WEIGHT else goal.rows_of)
        # Among many results, what only one or two say is no name for them all, however much those are clicked.
        if not (is_apt and having) or goal.share(having) < max(self._least_named, _MIN_NAMED_BY_ONE / len(having)):
            return 0.0
        rows = {use.row for use in uses}
        # Words may be in many results, and yet stand together in few.
        together = min(len(rows) / min(len(having), _RESULTS_READ), 1)
        score = (
            goal.share(goal.rows(phrase)) * math.sqrt(together * goal.share(having)) * self._exclusiveness(goal, phrase)
        )
        score *= max(use.weight for use in uses) * (_WITH_QUERY if self._query_terms.issubset(phrase) else 1)
        score *= _BONUS if _KINDS.intersection(own) or any(use.phrase.is_defining for use in uses) else 1
        score *= _BONUS if own and any(self._searched(phrase, goal.results[row].id) for row in rows) else 1
        return score * _readability(own, uses, [goal.share([use.row]) for use in uses])

    def _exclusiveness(self, goal: GoalText, phrase: tuple[str, ...]) -> float:
        """It is 1 if no other goal has the phrase, and 0 if another has it as much as this one."""
        others = () if self._is_alone else self._goals
        rivals = [one.share(one.rows(phrase)) for one in others if one is not goal and phrase[0] in one.rows_of]
        return max(1 - max(rivals) / max(goal.share(goal.rows(phrase)), 1e-9), 0) if rivals else 1.0

    def _choose(self, of_text: list[tuple[float, str]], of_fields: list[tuple[float, str]], earlier: str) -> str:
        if not (ranked := of_text or of_fields):
            return ""
        best, label = ranked[0]
        good = [text for score, text in sorted(of_text + of_fields, reverse=True) if score >= _NEARLY_AS_GOOD * best]
        if earlier in good or set(earlier.split(", ")) <= set(good):
            return earlier
        # One word is seldom enough: "Saturn, moon" says more than "Saturn". Nor is a phrase that a field outdoes.
        said = terms(label, self._language)
        more = [text for text in good if self._query_terms.union(said).isdisjoint(terms(text, self._language))]
        is_enough = self._is_alone or (len(said) > 1 and good[0] == label)
        return label if is_enough or not more else f"{label}, {more[0]}"

    def _fallback(self, goal: GoalText, taken: set[str]) -> str:
        """For a goal that no phrase names: the query if it is the only goal, or else a title, or else an id."""
        titles = [_TITLE_PARTS.split(result.title)[0] for result in goal.results]
        if self._is_alone:
            titles = [*(title for title in titles if fold_case(title) == self._query), plain(self._query)]
        labels = (shorten(title, MAX_CHARS, placeholder="…").lstrip("…") or title[:MAX_CHARS] for title in titles)
        return next((label for label in labels if label and label.casefold() not in taken), goal.results[0].id)

    def _without_site(self, result: GoalResult) -> str:
        """A title without the parts that only name the site that it is on."""
        if len(parts := _TITLE_PARTS.split(result.title)) == 1 or "/" not in result.id:
            return result.title
        host = registrable_domain(result.id)

        def names_site(part: str) -> bool:
            found = terms(part, self._language)
            return self._query_terms.isdisjoint(found) and any(len(term) > 3 and term in host for term in found)

        return " | ".join(part for part in parts if not names_site(part)) or result.title

    def _keywords(self, goal: GoalText, telling: dict[str, float]) -> list[str]:
        """The terms that best set the goal apart, each as the first result that has it spells it."""
        words = {term: score for term, score in telling.items() if score and len(term) > 1 and not term.isdigit()}
        keywords = []
        for term in strongest({term: score * (1 + (term in _KINDS)) for term, score in words.items()}, _KEYWORDS):
            result = goal.results[min(goal.in_text[term])]
            text = next(one for one in (result.snippet, result.title) if term in terms(one, self._language))
            keywords.append(
                next(text[start:end] for found, start, end in tokens(text, self._language) if found == term)
            )
        return keywords


def _readability(own: list[str], uses: list[_Use], shares: list[float]) -> float:
    """A phrase reads well if it is short, has no filler, and is not a piece of a longer name."""
    phrase = uses[0].phrase.terms
    words = (len(phrase) + 2) // 2 if is_unspaced(phrase[0]) else len(own) + (len(own) < len(phrase))
    score = _SCORE_BY_WORDS[min(words, len(_SCORE_BY_WORDS) - 1)]
    # A number is a part of a name only at the end of a title's phrase. In a snippet it is usually a date.
    is_in_title = any(use.weight == 1 for use in uses)
    numbers = sum(map(str.isdigit, phrase[:1] if is_in_title else own))
    score *= 0.4 ** (numbers + (phrase[-1] in FILLER) + len(phrase) - len(set(phrase)))
    score *= 0.85 ** uses[0].phrase.spelling.count(":")
    runs_on: defaultdict[tuple[int, str], float] = defaultdict(float)
    for (found, _, _), share in zip(uses, shares, strict=True):
        runs_on[-1, found.before] += share * bool(found.before)
        # A name may stop before a word like "online".
        runs_on[1, found.after] += share * bool(found.after and found.after not in FILLER)
    for side in (-1, 1):
        parts = [share / sum(shares) for (at, _), share in runs_on.items() if at == side]
        score *= 1 - 0.25 * sum(parts) - 0.45 * max(parts) ** 2
    return score


def _spelling(uses: list[_Use]) -> str:
    """The commonest spelling, avoiding all capitals if there is a choice."""
    counts = Counter(use.phrase.spelling.removesuffix("'s").removesuffix("’s") for use in uses)
    return max(counts, key=lambda text: (not text.isupper(), counts[text] + text.istitle(), len(text)))
