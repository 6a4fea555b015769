"""Names for goals: a short phrase from their results, and the keywords behind it."""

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

FILLER_WORDS: Final = frozenset(
    [
        "amazon",
        "answers",
        "article",
        "articles",
        "available",
        "best",
        "blog",
        "browse",
        "buy",
        "category",
        "com",
        "contact",
        "copyright",
        "definition",
        "dictionary",
        "disambiguation",
        "download",
        "ebay",
        "encyclopedia",
        "facebook",
        "faq",
        "featuring",
        "features",
        "free",
        "full",
        "great",
        "guide",
        "imdb",
        "index",
        "known",
        "latest",
        "learn",
        "link",
        "links",
        "list",
        "located",
        "login",
        "made",
        "make",
        "menu",
        "myspace",
        "name",
        "named",
        "new",
        "offers",
        "offering",
        "online",
        "overview",
        "please",
        "provide",
        "provides",
        "providing",
        "read",
        "refer",
        "refers",
        "related",
        "results",
        "search",
        "see",
        "shop",
        "source",
        "top",
        "twitter",
        "usually",
        "various",
        "view",
        "visit",
        "wiki",
        "wikimedia",
        "wikipedia",
        "wiktionary",
        "world",
        "yahoo",
        "youtube",
        "called",
        "based",
        "first",
        "like",
        "well",
        "aol",
        "really",
        "become",
        "became",
        "case",
        "fact",
        "members",
        "time",
        "uses",
        "want",
        "britannica",
        "encyclopaedia",
        "cheats",
        "review",
        "reviews",
        "summary",
        "inside",
        "playing",
        "now",
        "new",
        "discuss",
        "celebs",
        "title",
        "tv",
        "photo",
        "photos",
        "pictures",
    ]
)
"""They help to tell pages apart, but make poor names."""

KIND_WORDS: Final = frozenset(
    [
        "actor",
        "actress",
        "aircraft",
        "airline",
        "album",
        "animal",
        "artist",
        "author",
        "band",
        "beer",
        "bird",
        "book",
        "brand",
        "camera",
        "car",
        "casino",
        "character",
        "church",
        "city",
        "club",
        "college",
        "comics",
        "company",
        "county",
        "disease",
        "drink",
        "element",
        "episode",
        "festival",
        "film",
        "fish",
        "fruit",
        "game",
        "god",
        "goddess",
        "hotel",
        "insect",
        "insurance",
        "island",
        "language",
        "magazine",
        "moon",
        "movie",
        "museum",
        "musical",
        "mythology",
        "newspaper",
        "novel",
        "opera",
        "park",
        "physicist",
        "planet",
        "plant",
        "radio",
        "recipe",
        "resort",
        "restaurant",
        "river",
        "school",
        "ship",
        "singer",
        "software",
        "song",
        "species",
        "star",
        "team",
        "temperature",
        "theatre",
        "town",
        "university",
        "weapon",
    ]
)
"""They say what kind of thing something is, which is what a tab should say first."""


_KEYWORDS: Final = 8
_FALLBACK_CHARS: Final = 48
_KEEP_IF_AS_GOOD: Final = 0.6
_SECOND_PHRASE: Final = 0.35
_BY_WORDS: Final = (0.0, 0.55, 1.0, 0.95, 0.7)
_TITLE_PARTS: Final = re.compile(r" (?:[-–—|:»]|--|::) ")
_KINDS: Final = frozenset(terms(" ".join(sorted(KIND_WORDS))))
_FILLER: Final = frozenset(terms(" ".join(sorted(FILLER_WORDS))))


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
    """Without stop words, so that spellings of one phrase are equal."""
    spelling: str
    before: str = ""
    """The term that runs straight into it, or "" where it starts cleanly."""
    after: str = ""
    whole: bool = True
    """It is all that stands between two marks of punctuation."""
    capitalised: bool = False
    defining: bool = False
    """It says what its subject is, as in "Mercury (planet)" or "is a small planet"."""


@lru_cache(maxsize=2048)
def phrases(text: str) -> tuple[Phrase, ...]:
    text = _ADDRESS.sub("|", text)
    found = [phrase for run in _runs(text) for phrase in _within(text, run)]
    if (qualified := _QUALIFIED.match(text)) and len(qualified[0]) <= _MAX_CHARS:
        found.append(Phrase(terms(qualified[0]), qualified[0], defining=True))
    return tuple(phrase for phrase in found if phrase.terms)


def _runs(text: str) -> Iterator[list[Token]]:
    """Words that no punctuation parts."""
    run: list[Token] = []
    for token in tokens(text):
        if run and not _joined(text, run[-1], token):
            yield run
            run = []
        run.append(token)
    if run:
        yield run


def _joined(text: str, left: Token, right: Token) -> bool:
    gap, word = text[left[2] : right[1]], text[left[1] : left[2]]
    if gap in (".", ",", "/") and word[-1].isdigit() and text[right[1]].isdigit():
        return True
    if gap in (".", ". ", "/"):
        return bool(_ABBREVIATION.fullmatch(word))
    return gap in _JOINS_WORDS


def _within(text: str, run: list[Token]) -> Iterator[Phrase]:
    words = [text[start:end] for _, start, end in run]
    lower = [word.casefold() for word in words]
    # Padded, so that every word has a neighbour on each side.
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
            term, spelling = run[last][0], text[run[first][1] : run[last][2]]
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
    """Another language's article, as in "La Plata"."""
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
    """By member."""
    in_titles: int = 0


def label_goals(
    query: str, goals: Sequence[Sequence[GoalResult]], earlier: Sequence[str | None] = ()
) -> list[GoalLabel]:
    """Members come most wanted first. A goal's `earlier` label stays while it is nearly as good as the best."""
    query_terms, names, taken = frozenset(terms(query)), [], set[str]()
    centres = [unit(total(member.vector for member in members)) for members in goals]
    coverage = [_coverage(members) for members in goals]
    for number, members in enumerate(goals):
        rivals = [other for n, other in enumerate(coverage) if n != number]
        telling = _telling(centres[number], coverage[number], rivals)
        scored = [pair for pair in _scored_labels(query_terms, members, telling) if pair[1].casefold() not in taken]
        label = _choose(query_terms, scored, earlier[number] if earlier else None) or _fallback(members, taken)
        taken.add(label.casefold())
        names.append(GoalLabel(label, _keywords(members, telling)))
    return names


def _coverage(members: Sequence[GoalResult]) -> dict[str, float]:
    counts = Counter(term for member in members for term in member.vector)
    # One result in a rival of one is weak evidence that the rival owns the word.
    return {term: count / (len(members) + 1) for term, count in counts.items()}


def _telling(centre: Vector, own: dict[str, float], rivals: list[dict[str, float]]) -> Vector:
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


def _scored_labels(query: frozenset[str], members: Sequence[GoalResult], telling: Vector) -> list[tuple[float, str]]:
    candidates: defaultdict[tuple[str, ...], _Candidate] = defaultdict(_Candidate)
    for number, member in enumerate(members):
        for in_title, text, weight in ((True, _without_site(member, query), 1.0), (False, member.snippet, 0.7)):
            for phrase in phrases(text):
                candidate = candidates[phrase.terms]
                candidate.seen.append(phrase)
                candidate.in_titles += in_title
                known = candidate.support.get(number)
                candidate.support[number] = weight if known is None else min(known + 0.15, 1.3)
    best = max(telling.values(), default=0.0) or 1.0
    scored = []
    for phrase_terms, candidate in candidates.items():
        own = [term for term in phrase_terms if term not in query]
        if meaning := _meaning([telling.get(term, 0.0) / best for term in own]):
            support = sum(candidate.support.values()) ** 0.75
            if len(candidate.support) == 1 and len(members) > 3:
                support *= 0.6
            scored.append(
                (meaning**0.75 * support * _form(phrase_terms, own, query, candidate), _spelling(candidate.seen))
            )
    return scored


def _without_site(member: GoalResult, query: frozenset[str]) -> str:
    """A title without the parts that only name the site that it is on."""
    host = registrable_domain(member.id) if "/" in member.id else ""
    parts = _TITLE_PARTS.split(member.title)
    site = [p for p in parts if query.isdisjoint(terms(p)) and any(len(t) > 3 and t in host for t in terms(p))]
    return " | ".join(part for part in parts if part not in site) or member.title


def _meaning(weights: list[float]) -> float:
    """A phrase is as telling as its best word, less for every word that tells nothing."""
    return (max(weights) + sum(weights) / len(weights)) / 2 * 0.4 ** weights.count(0.0) if any(weights) else 0.0


def _form(phrase: tuple[str, ...], own: list[str], query: frozenset[str], candidate: _Candidate) -> float:
    """How well it reads as the name of a tab."""
    seen, names_query = candidate.seen, len(own) < len(phrase)
    words = len(own) + names_query
    if is_unspaced(phrase[0]):
        words = (len(phrase) + 2) // 2
    form = _BY_WORDS[min(words, len(_BY_WORDS) - 1)]
    if names_query:
        form *= 1.3 if query.issubset(phrase) else 0.7
    if len(set(phrase)) < len(phrase) or phrase[0].isdigit() or all(len(term) < 2 for term in own):
        form *= 0.3
    elif all(term.isdigit() for term in own):
        form *= 0.45
    for neighbours in filter(any, ([p.before for p in seen], [p.after for p in seen])):
        # Always beside the same word, it is a piece of something longer. Never at an edge, it may be.
        word, count = Counter(neighbours).most_common(1)[0] if len(seen) > 1 else (neighbours[0], 1)
        if all(neighbours):
            form *= 0.45 if count == len(seen) else 0.8
        elif word and count > len(seen) / 2:
            form *= 0.75
    if any(p.defining for p in seen):
        return form * 1.8
    if len(candidate.support) == 1 and not candidate.in_titles and not any(p.whole or p.capitalised for p in seen):
        form *= 0.4  # Words from the middle of one sentence, as likely to end in a verb as not.
    return form * (1.2 if any(p.whole for p in seen) else 1.0) * (1.15 if candidate.in_titles else 1.0)


def _spelling(seen: list[Phrase]) -> str:
    """The commonest, and never in capitals if there is a choice."""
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
        nearly_as_good = {terms(text) for score, text in ranked if score >= _KEEP_IF_AS_GOOD * best}
        if terms(earlier) in nearly_as_good or terms(earlier.partition(", ")[0]) in nearly_as_good:
            return earlier
    if len(tokens(label)) > 1:
        return label
    # One word alone is seldom enough: "Saturn" is helped by "moon".
    for score, text in ranked[1:]:
        if score >= _SECOND_PHRASE * best and len(tokens(text)) <= 3:
            if terms(label)[0] in terms(text):
                return text
            if query.isdisjoint(terms(text)):
                return f"{label}, {text}"
    return label


def _fallback(members: Sequence[GoalResult], taken: set[str]) -> str:
    """With no telling words, a goal goes by its most wanted result. Ids are unique, so this always finds a name."""
    titles = [member.title[:_FALLBACK_CHARS].strip() for member in members if member.title]
    return next((title for title in titles if title.casefold() not in taken), members[0].id)


def _keywords(members: Sequence[GoalResult], telling: Vector) -> list[str]:
    words = {term: weight for term, weight in telling.items() if weight and len(term) > 1 and not term.isdigit()}
    spellings: dict[str, Counter[str]] = {term: Counter() for term in strongest(words, _KEYWORDS)}
    for text in (text for member in members for text in (member.snippet, member.title)):
        for term, start, end in tokens(text):
            if term in spellings:
                spellings[term][text[start:end]] += 1
    return [counts.most_common(1)[0][0] for counts in spellings.values()]
