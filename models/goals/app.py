"""What an app's queries learn from each other."""

from typing import Final

from msgspec import field

from models.goals.mixture.click_model import ClickModelStats
from models.keys import fingerprint
from models.ranking.examination import ENOUGH_LISTS, Examination

# These bound the table to about 30 KB.
_MAX_QUERIES: Final = 1500
_RESULTS_PER_QUERY: Final = 4
# A query leads to a result that takes this share of its clicks.
_MIN_SHARE: Final = 0.15


class AppStats(ClickModelStats, array_like=True, dict=True):
    """The click model's statistics, and the results that each busy query leads to.

    A phrase that users search for makes a good label for the results that they then click. The table holds only hashes,
    and labels are spelt from the results' own text, so nothing that a user typed shows under another query.
    """

    leads_to: dict[int, list[int]] = field(default_factory=dict)
    leads_changed: int = 0
    examination: Examination = field(default_factory=Examination)
    """The ranker's. The click model has its own, which leaves out that users stop after a click."""

    def ranking_propensity(self) -> list[float]:
        """The click model's stands in until results have been moved."""
        return self.examination.propensity if self.examination.lists >= ENOUGH_LISTS else self.propensity()

    def version(self) -> tuple[float, ...]:
        """It changes whenever they do."""
        return self.sessions, self.leads_changed, self.examination.lists

    def note_query(self, terms: tuple[str, ...], clicks: dict[str, float]) -> None:
        """Takes a query's terms, and its clicks by result id."""
        enough = _MIN_SHARE * sum(clicks.values())
        most = sorted((name for name in clicks if clicks[name] >= enough), key=lambda name: -clicks[name])
        results = sorted(map(_hash, most[:_RESULTS_PER_QUERY]))
        if self.leads_to.get(key := _hash(terms)) != results:
            self.leads_to.pop(key, None)
            self.leads_to[key] = results
            self.leads_changed += 1
            if len(self.leads_to) > _MAX_QUERIES:
                del self.leads_to[next(iter(self.leads_to))]

    def is_searched(self, terms: tuple[str, ...], result: str) -> bool:
        results = self.leads_to.get(_hash(terms))
        return results is not None and _hash(result) in results


def _hash(value: object) -> int:
    return fingerprint(value) >> 32
