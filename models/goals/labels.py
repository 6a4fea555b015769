"""Labels for goals: a short phrase from their results' text, and the keywords behind it.

A phrase is scored by how well its words set the goal apart, by the share of the goal's clicks that it names, and by how
well it reads. The weights in those scores are heuristics, set by reading the labels of the Best Buy, RankLens and
AMBIENT queries. tests/models/goals/test_labels.py shows what they are meant to give.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Final, NamedTuple

import regex
from msgspec import Struct

from models.keys import fold_case
from models.text.terms import ENGLISH, Token, is_commonplace, is_unspaced, plain, terms, tokens
from models.text.vectors import FILLER, Vector, strongest, total, unit
from models.urls import registrable_domain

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
# Only a goal's most clicked results are read for phrases.
_RESULTS_READ: Final = 20
# A label must name this share of its goal's clicks. The stricter share holds for one word from snippets, which may be
# common by chance, and for a query's only goal, which can do without a label.
_MIN_NAMED: Final = 0.15
_MIN_NAMED_STRICTLY: Final = 0.5
# A phrase scores this many times more if users search for it, and then click the goal's results.
_SEARCHED_BONUS: Final = 2.0
# A label stays while it scores this part of the best score. A lower ratio renames goals less often.
_KEEP_LABEL_RATIO: Final = 0.5
# A label of one word is extended by a phrase that scores at least this part of the label's score.
_SECOND_PHRASE_RATIO: Final = 0.35
# That phrase must also name this part of the clicks that the word names.
_SECOND_PHRASE_NAMED: Final = 0.4
# This is indexed by a phrase's number of words. Two or three make the best label.
_SCORE_BY_WORDS: Final = (0.0, 0.55, 1.0, 0.95, 0.7)
_TITLE_PARTS: Final = re.compile(r" (?:[-–—|:»]|--|::) ")
_KINDS: Final = frozenset(terms(_KIND_WORDS))


# A label must fit on a tab. Scripts without spaces are measured in pairs of characters.
_MAX_WORDS: Final = 4
_MAX_TITLE_WORDS: Final = 7
_MAX_CHARACTER_PAIRS: Final = 7
_MAX_CHARS: Final = 40
_JOINS_WORDS: Final = frozenset(["", " ", "-", " & ", " + ", "' ", "’ "])
_INSIDE_NAMES: Final = frozenset(["of", "and", "for", "from", "in", "on", "at", "de", "del", "des", "der", "la", "von"])
_ADDRESS: Final = regex.compile(r"\S*(?:https?:|www\.|\.(?:com|org|net|edu|gov|co\.\w\w|html?)\b|@)\S*", regex.I)
_STRAY_LETTER: Final = regex.compile(r" \p{Ll}$")
_DATELINE: Final = regex.compile(r"^\p{L}{3} \d\d?, \d{4}")
_ABBREVIATION: Final = regex.compile(r"\p{Lu}|St|Mt|Dr|Ft|Mr|Mrs|[Vv]s|Vol")
_CUT_OFF: Final = regex.compile(r" ?\.\.")
_SIMPLE_TITLE: Final = regex.compile(r"[^|<>()\[\]{}*_=]+")
_FIRST_CLAUSE: Final = regex.compile(r"(.{8,}?)(?:[:,;] | \()")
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
def phrases(text: str, language: str, is_title: bool) -> tuple[Phrase, ...]:
    """The phrases of a text that could stand alone as a label."""
    text = _DATELINE.sub("", _ADDRESS.sub("|", text))
    runs = list(_runs(text, language))
    found = [phrase for run in runs for phrase in _phrases_of_run(text, run, language)]
    if (qualified := _QUALIFIED.match(text)) and len(qualified[0]) <= _MAX_CHARS:
        found.append(Phrase(terms(qualified[0], language), qualified[0], defining=True))
    if is_title:
        # A title, or a part of one, is a name however it starts: "Just Dance 3", "Need for Speed: The Run".
        whole = [[token for run in runs for token in run]] if len(runs) > 1 and _SIMPLE_TITLE.fullmatch(text) else []
        names = [name for run in runs + whole if (name := _as_name(text, run))]
        found = names + [phrase for phrase in found if all(phrase.terms != name.terms for name in names)]
    return tuple(phrase for phrase in found if phrase.terms and not _is_scrap(phrase))


def _as_name(text: str, run: list[Token]) -> Phrase | None:
    spelling = text[run[0][1] : run[-1][2]]
    is_capitalised = all(not text[start].islower() for term, start, _ in run if term) and spelling[0].isupper()
    ends_well = (run[-1][0] or text[run[-1][1]].isupper()) and not _CUT_OFF.match(text, run[-1][2])
    if is_capitalised and ends_well and len(spelling) <= _MAX_CHARS and len(run) <= _MAX_TITLE_WORDS:
        return Phrase(tuple(term for term, _, _ in run if term), spelling, capitalised=True)
    return None


def _is_scrap(phrase: Phrase) -> bool:
    """Two characters can be a word only in a script without spaces, and only punctuation can show that they are."""
    if is_unspaced(phrase.spelling):
        return len(phrase.spelling) < 3 and not phrase.whole
    if _STRAY_LETTER.search(phrase.spelling):
        return True
    return sum(map(str.isalnum, phrase.spelling)) < 3 and not phrase.spelling.endswith(("++", "#"))


def _runs(text: str, language: str) -> Iterator[list[Token]]:
    """Splits a text at its punctuation, into runs of words."""
    run: list[Token] = []
    for token in tokens(text, language):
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


def _phrases_of_run(text: str, run: list[Token], language: str) -> Iterator[Phrase]:
    words = [text[start:end] for _, start, end in run]
    lower = [word.casefold() for word in words]
    # The terms are padded, so that every word has a neighbour on each side.
    near = ["", *(term for term, _, _ in run), ""]
    hyphen = [False, *(text[a[2] : b[1]] == "-" for a, b in pairwise(run)), False]
    defined = {
        n + 2 for n in range(len(run) - 1) if lower[n] in ("is", "was", "are") and lower[n + 1] in ("a", "an", "the")
    }
    # What comes just before "..." may be half a name.
    usable = len(run) - bool(_CUT_OFF.match(text, run[-1][2]))
    for first in range(usable):
        if hyphen[first] or not (run[first][0] or (language == ENGLISH and _starts_name(words, first))):
            continue
        longest = _MAX_CHARACTER_PAIRS if is_unspaced(words[first]) else _MAX_WORDS
        introduced = any(first - n in defined and all(near[first - n + 1 : first + 1]) for n in range(4))
        found: tuple[str, ...] = ()
        capitalised = True
        for last in range(first, usable):
            term = run[last][0]
            spelling = text[run[first][1] : run[last][2]]
            links = last == first or hyphen[last] or lower[last] in _INSIDE_NAMES or language != ENGLISH
            if not (term or links or (lower[last] == "the" and lower[last - 1] in _INSIDE_NAMES)):
                break
            if len(found) == longest or len(spelling) > _MAX_CHARS:
                break
            if term:
                found += (term,)
                capitalised &= not words[last][0].islower()
                if not hyphen[last + 1]:
                    whole = last == len(run) - 1 and not any(near[: first + 1])
                    after = near[last + 2] or (_rest_of_name(words, last) if capitalised else "")
                    yield Phrase(found, spelling, near[first], after, whole, capitalised, introduced and not after)


def _rest_of_name(words: list[str], last: int) -> str:
    """The word with which a name goes on after "of" or "of the", as "Game" does in "Game of the Year"."""
    rest = [word for word in words[last + 1 : last + 4] if word.casefold() != "the"]
    return rest[1] if len(rest) > 1 and rest[0].casefold() == "of" and rest[1][0].isupper() else ""


def _starts_name(words: list[str], index: int) -> bool:
    """Whether a stop word is another language's article that starts a name, as in "La Plata"."""
    return words[index] in ("La", "Le", "Les", "Los", "Las", "El", "De", "Del")


class GoalResult(NamedTuple):
    id: str
    title: str
    snippet: str
    vector: Vector
    clicks: float = 1.0


class GoalLabel(NamedTuple):
    label: str
    keywords: list[str]


class _Candidate(Struct, gc=False):
    seen: list[Phrase] = []
    support: dict[int, float] = {}
    """How strongly each of the goal's results, by index, supports the phrase."""
    in_titles: int = 0


class _Scored(NamedTuple):
    score: float
    spelling: str
    named: float
    """The share of the goal's clicks that go to results with this phrase."""


Searched = Callable[[tuple[str, ...], str], bool]
"""Says whether a query with these terms often leads to the result with this id."""


def label_goals(
    query: str,
    goals: Sequence[Sequence[GoalResult]],
    earlier: Sequence[str | None] = (),
    language: str = ENGLISH,
    searched: Searched = lambda _terms, _id: False,
    is_whole_query: bool = False,
    settled: Sequence[GoalLabel | None] = (),
) -> list[GoalLabel]:
    """Each goal lists its most clicked results first. Its `earlier` label stays while nearly as good as the best.

    With `is_whole_query`, the goals are all that the query's users want, so an only goal may be named by the query.
    A goal that has a `settled` label keeps it.
    """
    query_terms = frozenset(terms(query, language))
    is_alone = is_whole_query and len(goals) == 1
    goals = [_with_shares(members) for members in goals]
    coverage = [total(dict.fromkeys(member.vector, member.clicks) for member in members) for members in goals]
    names = []
    taken = {name.label.casefold() for name in settled if name}
    for number, members in enumerate(goals):
        if settled and (name := settled[number]):
            names.append(name)
            continue
        centre = unit(total({t: w * member.clicks for t, w in member.vector.items()} for member in members))
        rivals = [other for n, other in enumerate(coverage) if n != number]
        distinctive = _distinctive_terms(centre, coverage[number], rivals)
        candidates = _candidates(query_terms, members[:_RESULTS_READ], language)
        scored = _scored(query_terms, members, candidates, distinctive, searched, is_alone)
        free = [one for one in scored if one.spelling.casefold() not in taken]
        label = _choose(query_terms, free, earlier[number] if earlier else None, language)
        keywords = _keywords(members, distinctive, language)
        if label is None and is_alone:
            label = _own_words(query, candidates, language)
        elif label is None:
            shared = [word for term, word in keywords.items() if coverage[number][term] >= _MIN_NAMED]
            label = _fallback(members, [word for word in shared if not is_commonplace(word, language)], taken)
        taken.add(label.casefold())
        names.append(GoalLabel(label, list(keywords.values())))
    return names


def _with_shares(members: Sequence[GoalResult]) -> list[GoalResult]:
    """The results, with their shares of the goal's clicks in the place of their counts."""
    clicks = sum(member.clicks + 0.1 for member in members)
    return [member._replace(clicks=(member.clicks + 0.1) / clicks) for member in members]


def _distinctive_terms(centre: Vector, own: dict[str, float], rivals: list[dict[str, float]]) -> Vector:
    """How much each term says of this goal and not of the others."""
    shared = dict.fromkeys(centre, 0.0)
    for rival in rivals:
        for term in centre.keys() & rival.keys():
            shared[term] = max(shared[term], rival[term] / own[term])
    return {
        term: weight * (1 - shared[term]) * (2.0 if term in _KINDS else 1.0)
        for term, weight in centre.items()
        if term not in FILLER and shared[term] < 1
    }


def _candidates(
    query: frozenset[str], members: Sequence[GoalResult], language: str
) -> dict[tuple[str, ...], _Candidate]:
    candidates: defaultdict[tuple[str, ...], _Candidate] = defaultdict(_Candidate)
    for number, member in enumerate(members):
        title = _without_site(member, query, language)
        for in_title, text, weight in ((True, title, 1.0), (False, member.snippet, 0.7)):
            for phrase in phrases(text, language, in_title):
                if not in_title and is_commonplace(phrase.spelling, language):
                    continue
                candidate = candidates[phrase.terms]
                candidate.seen.append(phrase)
                candidate.in_titles += in_title
                known = candidate.support.get(number)
                candidate.support[number] = weight if known is None else min(known + 0.15, 1.3)
    return candidates


def _scored(
    query: frozenset[str],
    members: Sequence[GoalResult],
    candidates: dict[tuple[str, ...], _Candidate],
    distinctive: Vector,
    searched: Searched,
    is_alone: bool,
) -> Iterator[_Scored]:
    best = max(distinctive.values(), default=0.0) or 1.0
    shares = [member.clicks for member in members]
    # An only goal has nothing to be told apart from, and "Call of Duty" would be a poor name for "black ops".
    needed = query.intersection(term for phrase, one in candidates.items() if 0 in one.support for term in phrase)
    needed = needed if is_alone else frozenset()
    for phrase, candidate in candidates.items():
        is_weak = len(phrase) == 1 and not candidate.in_titles
        named = sum([shares[n] for n in candidate.support])
        if named < (_MIN_NAMED_STRICTLY if is_alone or is_weak else _MIN_NAMED):
            continue
        own = [term for term in phrase if term not in query]
        informativeness = _informativeness([distinctive.get(term, 0.0) / best for term in own])
        if not own and any(seen.whole and not members[n].vector for n in candidate.support for seen in candidate.seen):
            # The result says nothing but the query, and that is what sets it apart.
            informativeness = 1.0
        if not informativeness or not needed.issubset(phrase):
            continue
        is_searched = bool(own) and any(searched(phrase, members[n].id) for n in candidate.support)
        if is_searched or not _is_piece(candidate, query):
            support = sum([shares[n] * strength for n, strength in candidate.support.items()])
            score = (informativeness * support) ** 0.75 * _readability(phrase, own, query, candidate)
            yield _Scored(score * (_SEARCHED_BONUS if is_searched else 1.0), _spelling(candidate.seen), named)


def _is_piece(candidate: _Candidate, query: frozenset[str]) -> bool:
    """Whether a name always runs on into the same word, or on from it, as in "Modern Warfare"."""
    seen = candidate.seen
    if len(seen) == 1 and not (candidate.in_titles or is_unspaced(seen[0].spelling)):
        return False
    before = {phrase.before for phrase in seen}
    after = {phrase.after for phrase in seen}
    # A name may stop before a word like "online", but not in the middle of such words.
    may_stop = after <= FILLER and seen[0].terms[-1] not in FILLER
    runs_on = len(after) == 1 and after != {""} and not may_stop
    return runs_on or (len(before) == 1 and before.isdisjoint(["", *query]))


def _without_site(member: GoalResult, query: frozenset[str], language: str) -> str:
    """A title without the parts that only name the site that it is on."""
    host = registrable_domain(member.id) if "/" in member.id else ""

    def names_site(part: str) -> bool:
        found = terms(part, language)
        return query.isdisjoint(found) and any(len(term) > 3 and term in host for term in found)

    return " | ".join(part for part in _TITLE_PARTS.split(member.title) if not names_site(part)) or member.title


def _informativeness(weights: list[float]) -> float:
    """A phrase scores by its best and its mean word, and loses for each word that sets nothing apart."""
    return (max(weights) + sum(weights) / len(weights)) / 2 * 0.4 ** weights.count(0.0) if any(weights) else 0.0


def _readability(phrase: tuple[str, ...], own: list[str], query: frozenset[str], candidate: _Candidate) -> float:
    """How well a phrase reads as the name of a tab."""
    seen = candidate.seen
    names_query = len(own) < len(phrase)
    words = len(own) + names_query if own else 2
    if is_unspaced(phrase[0]):
        words = (len(phrase) + 2) // 2
    score = _SCORE_BY_WORDS[min(words, len(_SCORE_BY_WORDS) - 1)]
    if names_query:
        score *= 1.3 if query.issubset(phrase) else 0.7
    if len(set(phrase)) < len(phrase) or phrase[0].isdigit() or (len(phrase) == 1 and len(phrase[0]) < 2):
        score *= 0.3
    elif phrase[-1].isdigit() and not candidate.in_titles:
        # In a snippet, this is usually a date.
        score *= 0.3
    elif own and all(term.isdigit() for term in own) and not any(p.whole for p in seen):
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


def _choose(query: frozenset[str], scored: list[_Scored], earlier: str | None, language: str) -> str | None:
    if not scored:
        return None
    ranked = sorted(scored, reverse=True)
    best, label, most_named = ranked[0]
    if earlier:
        nearly_as_good = {text.casefold() for score, text, _ in ranked if score >= _KEEP_LABEL_RATIO * best}
        if (
            all(part.casefold() in nearly_as_good for part in earlier.split(", "))
            or earlier.casefold() in nearly_as_good
        ):
            return earlier
    if len(tokens(label, language)) > 1:
        return label
    # One word is seldom enough: "Saturn, moon" says more than "Saturn".
    for score, text, named in ranked[1:]:
        if (
            score >= _SECOND_PHRASE_RATIO * best
            and named > _SECOND_PHRASE_NAMED * most_named
            and len(tokens(text, language)) <= 3
        ):
            if terms(label, language)[0] in terms(text, language):
                return text
            if query.isdisjoint(terms(text, language)):
                return f"{label}, {text}"
    return label


def _own_words(query: str, candidates: dict[tuple[str, ...], _Candidate], language: str) -> str:
    """The query, spelt as the titles spell it if they do."""
    found = candidates.get(terms(query, language))
    spellings = (phrase.spelling for phrase in found.seen) if found and found.in_titles else ()
    return next((text for text in spellings if fold_case(text) == query), None) or _shortened(plain(query))


def _fallback(members: Sequence[GoalResult], keywords: list[str], taken: set[str]) -> str:
    """For a goal that no phrase names: its keywords if no result stands out, or else a title, or else an id."""
    broad = [", ".join(keywords[:3])] if members[0].clicks < _MIN_NAMED else []
    choices = [*broad, *(_shortened(member.title) for member in members[:_RESULTS_READ])]
    return next((label for label in choices if label and label.casefold() not in taken), members[0].id)


def _shortened(title: str) -> str:
    """A title's first part. A long one is cut at its punctuation if it can be, and otherwise after a whole word."""
    title = _TITLE_PARTS.split(title)[0]
    if len(title) <= _FALLBACK_CHARS and not title.endswith("..."):
        return title
    start = title[: _FALLBACK_CHARS + 1]
    if clause := _FIRST_CLAUSE.match(start):
        return clause[1]
    ends = [end for term, _, end in tokens(start) if term and end <= _FALLBACK_CHARS]
    return start[: max(ends, default=_FALLBACK_CHARS)]


def _keywords(members: Sequence[GoalResult], distinctive: Vector, language: str) -> dict[str, str]:
    """The most distinctive terms, each with its commonest spelling."""
    words = {term: weight for term, weight in distinctive.items() if weight and len(term) > 1 and not term.isdigit()}
    spellings: dict[str, Counter[str]] = {term: Counter() for term in strongest(words, _KEYWORDS)}
    for text in (text for member in members for text in (member.snippet, member.title)):
        for term, start, end in tokens(text, language):
            if term in spellings:
                spellings[term][text[start:end]] += 1
    return {term: counts.most_common(1)[0][0] for term, counts in spellings.items()}
