"""Labels for goals: a short phrase from their results' text, and the keywords behind it.

Each phrase is scored by how well its words set the goal apart, by how many results have it, and by how well it reads.
The weights in those scores are heuristics, and tests/models/goals/test_labels.py shows what they are meant to give.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Final, NamedTuple

import regex
from msgspec import Struct

from models.text.terms import Token, is_unspaced, terms, tokens
from models.text.vectors import Vector, strongest, total, unit
from models.urls import registrable_domain

# These words help to tell documents apart, but make poor labels.
_FILLER_WORDS: Final = """
amazon answers aol article articles available based became become best blog britannica browse buy called case category
celebs cheats com contact copyright definition dictionary disambiguation discuss download ebay encyclopaedia
encyclopedia facebook fact faq features featuring first free full great guide imdb index inside known latest learn like
link links list located login made make members menu myspace name named new now offering offers online overview photo
photos pictures playing please provide provides providing read really refer refers related results review reviews search
see shop source summary time title top tv twitter uses usually various view visit want well wiki wikimedia wikipedia
wiktionary world yahoo youtube
"""
# These words say what kind of thing something is, which is what a label should say first.
_KIND_WORDS: Final = """
actor actress aircraft airline album animal artist author band beer bird book brand camera car casino character church
city club college comics company county disease drink element episode festival film fish fruit game god goddess hotel
insect insurance island language magazine moon movie museum musical mythology newspaper novel opera park physicist
planet plant radio recipe resort restaurant river school ship singer software song species star team temperature theatre
town university weapon
"""
_KEYWORDS: Final = 8
_FALLBACK_CHARS: Final = 48
# A label stays while it scores this part of the best score. A lower ratio renames goals less often.
_KEEP_LABEL_RATIO: Final = 0.6
# A label of one word is extended by a phrase that scores at least this part of the label's score.
_SECOND_PHRASE_RATIO: Final = 0.35
# This is indexed by a phrase's number of words. Two or three make the best label.
_SCORE_BY_WORDS: Final = (0.0, 0.55, 1.0, 0.95, 0.7)
_TITLE_PARTS: Final = re.compile(r" (?:[-–—|:»]|--|::) ")
_KINDS: Final = frozenset(terms(_KIND_WORDS))
_FILLER: Final = frozenset(terms(_FILLER_WORDS))


# A label must fit on a tab. Scripts without spaces are measured in pairs of characters.
_MAX_WORDS: Final = 4
_MAX_CHARACTER_PAIRS: Final = 7
_MAX_CHARS: Final = 40
_JOINS_WORDS: Final = frozenset(["", " ", "-", " & ", "' ", "’ "])
_INSIDE_NAMES: Final = frozenset(["of", "and", "for", "from", "in", "on", "at", "de", "del", "des", "der", "la", "von"])
_ADDRESS: Final = regex.compile(r"\S*(?:https?:|www\.|\.(?:com|org|net|edu|gov|co\.\w\w|html?)\b|@)\S*", regex.I)
_ABBREVIATION: Final = regex.compile(r"\p{Lu}|St|Mt|Dr|Ft")
_QUALIFIED: Final = regex.compile(r"([^()|:]{1,30}) \(([^()]{2,30})\)")


class Phrase(NamedTuple):
    terms: tuple[str, ...]
    """Its terms without stop words, so that different spellings of one phrase are equal."""
    spelling: str
    before: str = ""
    """The term that runs straight into it, or "" where it starts cleanly."""
    after: str = ""
    whole: bool = True
    """Whether it is all that stands between two marks of punctuation."""
    capitalised: bool = False
    defining: bool = False
    """Whether it says what its subject is, as in "Mercury (planet)" or "is a small planet"."""


@lru_cache(maxsize=2048)
def phrases(text: str) -> tuple[Phrase, ...]:
    """The phrases of a text that could stand alone as a label."""
    text = _ADDRESS.sub("|", text)
    found = [phrase for run in _runs(text) for phrase in _phrases_of_run(text, run)]
    if (qualified := _QUALIFIED.match(text)) and len(qualified[0]) <= _MAX_CHARS:
        found.append(Phrase(terms(qualified[0]), qualified[0], defining=True))
    return tuple(phrase for phrase in found if phrase.terms)


def _runs(text: str) -> Iterator[list[Token]]:
    """Splits a text at its punctuation, into runs of words."""
    run: list[Token] = []
    for token in tokens(text):
        if run and not _joined(text, run[-1], token):
            yield run
            run = []
        run.append(token)
    if run:
        yield run


def _joined(text: str, left: Token, right: Token) -> bool:
    gap = text[left[2] : right[1]]
    word = text[left[1] : left[2]]
    if gap in (".", ",", "/") and word[-1].isdigit() and text[right[1]].isdigit():
        return True
    if gap in (".", ". ", "/"):
        return bool(_ABBREVIATION.fullmatch(word))
    return gap in _JOINS_WORDS


def _phrases_of_run(text: str, run: list[Token]) -> Iterator[Phrase]:
    words = [text[start:end] for _, start, end in run]
    lower = [word.casefold() for word in words]
    # The terms are padded, so that every word has a neighbour on each side.
    near = ["", *(term for term, _, _ in run), ""]
    hyphen = [False, *(text[a[2] : b[1]] == "-" for a, b in pairwise(run)), False]
    defined = {
        n + 2 for n in range(len(run) - 1) if lower[n] in ("is", "was", "are") and lower[n + 1] in ("a", "an", "the")
    }
    for first in range(len(run)):
        if hyphen[first] or not (run[first][0] or _starts_name(words, first)):
            continue
        longest = _MAX_CHARACTER_PAIRS if is_unspaced(words[first]) else _MAX_WORDS
        introduced = any(first - n in defined and all(near[first - n + 1 : first + 1]) for n in range(4))
        found: tuple[str, ...] = ()
        capitalised = True
        for last in range(first, len(run)):
            term = run[last][0]
            spelling = text[run[first][1] : run[last][2]]
            links = last == first or hyphen[last] or lower[last] in _INSIDE_NAMES
            if not (term or links or (lower[last] == "the" and lower[last - 1] in _INSIDE_NAMES)):
                break
            if len(found) == longest or len(spelling) > _MAX_CHARS:
                break
            if term:
                found += (term,)
                capitalised &= not words[last][0].islower()
                if not hyphen[last + 1]:
                    whole = last == len(run) - 1 and not any(near[: first + 1])
                    after = near[last + 2]
                    yield Phrase(found, spelling, near[first], after, whole, capitalised, introduced and not after)


def _starts_name(words: list[str], index: int) -> bool:
    """Whether a stop word is another language's article that starts a name, as in "La Plata"."""
    return words[index] in ("La", "Le", "Les", "Los", "Las", "El", "De", "Del")


class GoalResult(NamedTuple):
    id: str
    title: str
    snippet: str
    vector: Vector


class GoalLabel(NamedTuple):
    label: str
    keywords: list[str]


class _Candidate(Struct, gc=False):
    seen: list[Phrase] = []
    support: dict[int, float] = {}
    """How strongly each of the goal's results, by index, supports the phrase."""
    in_titles: int = 0


def label_goals(
    query: str, goals: Sequence[Sequence[GoalResult]], earlier: Sequence[str | None] = ()
) -> list[GoalLabel]:
    """Each goal lists its most wanted results first. Its `earlier` label stays while nearly as good as the best."""
    query_terms = frozenset(terms(query))
    names = []
    taken = set[str]()
    centres = [unit(total(member.vector for member in members)) for members in goals]
    coverage = [_coverage(members) for members in goals]
    for number, members in enumerate(goals):
        rivals = [other for n, other in enumerate(coverage) if n != number]
        distinctive = _distinctive_terms(centres[number], coverage[number], rivals)
        scored = [pair for pair in _scored_labels(query_terms, members, distinctive) if pair[1].casefold() not in taken]
        label = _choose(query_terms, scored, earlier[number] if earlier else None) or _fallback(members, taken)
        taken.add(label.casefold())
        names.append(GoalLabel(label, _keywords(members, distinctive)))
    return names


def _coverage(members: Sequence[GoalResult]) -> dict[str, float]:
    counts = Counter(term for member in members for term in member.vector)
    # The added 1 is smoothing: a word in a goal's only result is weak evidence that the goal owns it.
    return {term: count / (len(members) + 1) for term, count in counts.items()}


def _distinctive_terms(centre: Vector, own: dict[str, float], rivals: list[dict[str, float]]) -> Vector:
    """How much each term says of this goal and not of the others."""
    shared = dict.fromkeys(centre, 0.0)
    for rival in rivals:
        for term in centre.keys() & rival.keys():
            shared[term] = max(shared[term], rival[term] / own[term])
    return {
        term: weight * (1 - shared[term]) * (2.0 if term in _KINDS else 1.0)
        for term, weight in centre.items()
        if term not in _FILLER and shared[term] < 1
    }


def _scored_labels(
    query: frozenset[str], members: Sequence[GoalResult], distinctive: Vector
) -> list[tuple[float, str]]:
    candidates: defaultdict[tuple[str, ...], _Candidate] = defaultdict(_Candidate)
    for number, member in enumerate(members):
        for in_title, text, weight in ((True, _without_site(member, query), 1.0), (False, member.snippet, 0.7)):
            for phrase in phrases(text):
                candidate = candidates[phrase.terms]
                candidate.seen.append(phrase)
                candidate.in_titles += in_title
                known = candidate.support.get(number)
                candidate.support[number] = weight if known is None else min(known + 0.15, 1.3)
    best = max(distinctive.values(), default=0.0) or 1.0
    scored = []
    for phrase_terms, candidate in candidates.items():
        own = [term for term in phrase_terms if term not in query]
        if informativeness := _informativeness([distinctive.get(term, 0.0) / best for term in own]):
            support = sum(candidate.support.values()) ** 0.75
            if len(candidate.support) == 1 and len(members) > 3:
                support *= 0.6
            score = informativeness**0.75 * support * _readability(phrase_terms, own, query, candidate)
            scored.append((score, _spelling(candidate.seen)))
    return scored


def _without_site(member: GoalResult, query: frozenset[str]) -> str:
    """A title without the parts that only name the site that it is on."""
    host = registrable_domain(member.id) if "/" in member.id else ""
    parts = _TITLE_PARTS.split(member.title)
    site = [p for p in parts if query.isdisjoint(terms(p)) and any(len(t) > 3 and t in host for t in terms(p))]
    return " | ".join(part for part in parts if part not in site) or member.title


def _informativeness(weights: list[float]) -> float:
    """A phrase scores by its best and its mean word, and loses for each word that sets nothing apart."""
    return (max(weights) + sum(weights) / len(weights)) / 2 * 0.4 ** weights.count(0.0) if any(weights) else 0.0


def _readability(phrase: tuple[str, ...], own: list[str], query: frozenset[str], candidate: _Candidate) -> float:
    """How well a phrase reads as the name of a tab."""
    seen = candidate.seen
    names_query = len(own) < len(phrase)
    words = len(own) + names_query
    if is_unspaced(phrase[0]):
        words = (len(phrase) + 2) // 2
    score = _SCORE_BY_WORDS[min(words, len(_SCORE_BY_WORDS) - 1)]
    if names_query:
        score *= 1.3 if query.issubset(phrase) else 0.7
    if len(set(phrase)) < len(phrase) or phrase[0].isdigit() or all(len(term) < 2 for term in own):
        score *= 0.3
    elif all(term.isdigit() for term in own):
        score *= 0.45
    for neighbours in filter(any, ([p.before for p in seen], [p.after for p in seen])):
        # A phrase that always has the same neighbour is a piece of a longer one. A phrase that always has some
        # neighbour may be.
        word, count = Counter(neighbours).most_common(1)[0] if len(seen) > 1 else (neighbours[0], 1)
        if all(neighbours):
            score *= 0.45 if count == len(seen) else 0.8
        elif word and count > len(seen) / 2:
            score *= 0.75
    if any(p.defining for p in seen):
        return score * 1.8
    if len(candidate.support) == 1 and not candidate.in_titles and not any(p.whole or p.capitalised for p in seen):
        # Words from the middle of one sentence often end in a verb.
        score *= 0.4
    return score * (1.2 if any(p.whole for p in seen) else 1.0) * (1.15 if candidate.in_titles else 1.0)


def _spelling(seen: list[Phrase]) -> str:
    """The commonest spelling, avoiding all capitals if there is a choice."""
    spellings = [phrase.spelling.removesuffix("'s").removesuffix("’s") for phrase in seen]
    if len(seen) == 1:
        return spellings[0]
    counts = Counter(spellings)
    return max(counts, key=lambda text: (not text.isupper(), counts[text] + text.istitle(), len(text)))


def _choose(query: frozenset[str], scored: list[tuple[float, str]], earlier: str | None) -> str | None:
    if not scored:
        return None
    ranked = sorted(scored, reverse=True)
    best, label = ranked[0]
    if earlier:
        nearly_as_good = {terms(text) for score, text in ranked if score >= _KEEP_LABEL_RATIO * best}
        if terms(earlier) in nearly_as_good or terms(earlier.partition(", ")[0]) in nearly_as_good:
            return earlier
    if len(tokens(label)) > 1:
        return label
    # One word is seldom enough: "Saturn, moon" says more than "Saturn".
    for score, text in ranked[1:]:
        if score >= _SECOND_PHRASE_RATIO * best and len(tokens(text)) <= 3:
            if terms(label)[0] in terms(text):
                return text
            if query.isdisjoint(terms(text)):
                return f"{label}, {text}"
    return label


def _fallback(members: Sequence[GoalResult], taken: set[str]) -> str:
    """The title of the most wanted result, or else its id, for a goal that has no distinctive words."""
    titles = [member.title[:_FALLBACK_CHARS].strip() for member in members if member.title]
    return next((title for title in titles if title.casefold() not in taken), members[0].id)


def _keywords(members: Sequence[GoalResult], distinctive: Vector) -> list[str]:
    words = {term: weight for term, weight in distinctive.items() if weight and len(term) > 1 and not term.isdigit()}
    spellings: dict[str, Counter[str]] = {term: Counter() for term in strongest(words, _KEYWORDS)}
    for text in (text for member in members for text in (member.snippet, member.title)):
        for term, start, end in tokens(text):
            if term in spellings:
                spellings[term][text[start:end]] += 1
    return [counts.most_common(1)[0][0] for counts in spellings.values()]
