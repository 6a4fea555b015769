import pytest

from tests.browser.chromium import Chromium, Window
from tests.browser.site import Site
from tests.conftest import started


@pytest.fixture(scope="package")
def chromium(tmp_path_factory):
    yield from started(Chromium, tmp_path_factory)


@pytest.fixture
def window(chromium):
    with Window(chromium) as window:
        yield window


@pytest.fixture(scope="package")
def embedded_site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with Site(folder, "--data", folder / "data") as site:
        yield site


@pytest.fixture
def site(embedded_site, window, unique):
    embedded_site.start_test(window, unique)
    yield embedded_site
    embedded_site.fault = None
