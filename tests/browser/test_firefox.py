"""The tracker's main tests again, in Firefox."""

import pytest

from tests.browser import test_delivery, test_dwell, test_lists
from tests.browser.chromium import CONTROL
from tests.browser.firefox import Firefox, FirefoxWindow
from tests.conftest import started

CASES = [
    (test_lists.test_a_one_page_app_with_load_more_makes_one_search,),
    (test_lists.test_a_reload_a_return_from_page_two_and_a_second_mounting_are_the_same_search,),
    (test_lists.test_only_a_link_to_the_result_is_a_click_and_a_double_click_is_one,),
    (test_lists.test_a_cart_counts_only_for_the_search_that_it_came_from,),
    (test_lists.test_a_conversion_follows_its_page_through_a_change_of_url, "/p/", "?variant=2#reviews", "b"),
    (test_dwell.test_dwell_goes_on_over_further_pages_and_a_list_of_related_items,),
    (test_dwell.test_time_in_another_tab_is_not_dwell,),
    (test_dwell.test_a_conversion_in_a_new_tab_satisfies_its_click, {}, {"modifiers": CONTROL}),
    (test_dwell.test_a_tab_that_is_closed_unread_is_not_satisfied, "/p/"),
    (test_dwell.test_a_quick_view_has_the_time_that_it_was_open, "<aside role=dialog"),
    (test_delivery.test_events_outlast_an_outage,),
]


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    yield from started(Firefox, tmp_path_factory)


@pytest.fixture
def window(firefox):
    with FirefoxWindow(firefox) as window:
        yield window


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].__name__)
def test_in_firefox(site, case):
    test, *arguments = case
    test(site, *arguments)
