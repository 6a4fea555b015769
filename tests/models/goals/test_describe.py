from models.goals.describe import inherit_ids

CLICKS = {"a": 50, "b": 30, "c": 5, "d": 5}


def test_after_a_split_the_id_stays_with_most_of_the_clicks():
    assert inherit_ids({"g": set("abcd")}, [set("bcd"), set("a")], CLICKS) == [None, "g"]


def test_after_a_merge_the_larger_goal_keeps_its_id():
    assert inherit_ids({"small": set("cd"), "large": set("a")}, [set("acd")], CLICKS) == ["large"]


def test_one_stray_result_in_common_is_not_enough():
    assert inherit_ids({"g": set("ac")}, [set("bc")], CLICKS) == [None]
