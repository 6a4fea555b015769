import numpy as np
import pytest

from models.goals.method import Feedback
from models.goals.pseudo_documents import clicked_and_skipped, session_feedback
from models.goals.settings import GoalSettings


@pytest.mark.parametrize(
    ("clicked", "skipped", "expected"),
    [
        pytest.param([0.4, 0.8], [], 0.6, id="nothing skipped: the mean"),
        pytest.param([0.4, 0.8], [0.3], (1.2 - 0.5 * 0.3) / 1.5, id="the minimum is inside the interval"),
        pytest.param([0.5, 0.7], [0.0], 0.7, id="it is past the end, so the end"),
        pytest.param([0.4, 0.8], [0.0, 0.0, 0.1, 0.1, 0.0], 0.8, id="M < λL: the end further from the skipped"),
        pytest.param([0.1, 0.3], [0.9, 0.9, 0.8, 0.8, 0.9], 0.1, id="M < λL: the other end"),
        pytest.param([0.2, 0.8], [0.4, 0.6], 0.0, id="the clicked interval holds the skipped"),
        pytest.param([0.5], [0.1, 0.9], 0.0, id="the skipped interval holds the clicked"),
    ],
)
def test_clicked_and_skipped_by_hand(clicked, skipped, expected):
    assert clicked_and_skipped(np.array(clicked)[:, None], np.array(skipped)[:, None]) == pytest.approx([expected])


@pytest.mark.parametrize(
    ("form", "scope", "rows"),
    [
        ("clicked", "page", ((2,), ())),
        ("skipped", "page", ((2,), (0, 1))),
        ("clicked", "session", ((1, 2), ())),
        ("skipped", "session", ((1, 2), (0, 4))),
    ],
)
def test_which_results_stand_for_a_session(form, scope, rows):
    settings = GoalSettings(pseudo_document=form, pseudo_document_scope=scope)
    assert session_feedback([0, 1, 2, 3], [2], Feedback(clicked=(1, 99), skipped=(4,)), settings, range(5)) == rows
