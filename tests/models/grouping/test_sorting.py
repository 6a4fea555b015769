import pytest

from models.events import Text
from models.grouping.folders import Folder
from models.grouping.sorting import ORDERS, SortContext, pagerank, sort_folders

RESULTS = {str(rank): Text("jaguar" if rank == 4 else f"word{rank}") for rank in range(1, 11)}
VALUES = {"1": 0.1, "10": 0.9, "2": 0.6, "3": 0.2, "5": 0.2, "6": 0.2, "4": 0.7}
FOLDERS = [
    Folder("c", "Cars", ["1", "10"], VALUES.get, 0.2),
    Folder("a", "animals", ["2", "3", "5", "6"], VALUES.get, 0.5),
    Folder("b", "Bands", ["4"], VALUES.get, 0.3),
]
BY_HAND = {
    "avg-pr": "cab",  # .504, .097, .054
    "sum-pr": "cab",
    "avg-rank": "abc",  # 4, 4, 5.5: the tie goes to the higher top result
    "min-rank": "cab",
    "avg-value": "bca",  # .7, .5, .3
    "max-value": "cba",
    "size": "acb",
    "alphabetical": "abc",
    "query": "bca",
    "share": "abc",
    "session": "cab",  # .2 × e^2.5, .5, .3
}


def order(name, folders=FOLDERS, **facts):
    return "".join(folder.id for folder in sort_folders(folders, name, SortContext("jaguar", RESULTS, **facts)))


@pytest.mark.parametrize("name", sorted(set(ORDERS) - {"random"}))
def test_each_order_by_hand(name):
    assert order(name, session={"c": (1, 0)}) == BY_HAND[name]


def test_the_sum_of_pageranks_favours_size_where_their_mean_does_not():
    folders = [Folder("x", "", ["4"], float), Folder("y", "", ["5", "6", "7"], float)]
    assert (order("avg-pr", folders), order("sum-pr", folders)) == ("xy", "yx")


def test_the_random_order_is_seeded():
    assert order("random", seed=1) == order("random", FOLDERS[::-1], seed=1)
    assert len({order("random", seed=seed) for seed in range(60)}) == 6


def test_pagerank_by_hand():
    # a = .075 + .85·b/2 and a + b = 1, since b links nowhere.
    assert pagerank("ab", [("a", "b", 1), ("a", "elsewhere", 5)]) == pytest.approx({"a": 20 / 57, "b": 37 / 57})
    assert pagerank([], []) == {}
