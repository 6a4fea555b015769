import pytest

from tests.events import show
from tests.receiver import receiver
from tests.running import serving
from tests.servers import wait_until
from tests.streams.stages.test_drift import step, traffic

DRIFTING = [
    event | {"query": "<!channel> &\x1b\x9bjaguar"} for event in traffic(800, step([0.8, 0.2, 0], [0.2, 0.8, 0]))
]


@pytest.mark.slow
def test_an_alert_is_retried_through_a_restart_and_holds_nothing_up(tmp_path):
    with receiver(503) as hook:
        options = "--data", tmp_path / "state", "--webhook", hook.url
        with serving(tmp_path, *options) as call:
            call("/v1/events", DRIFTING)
            wait_until(lambda: hook.tries > 1, "a retry")
            assert call("/v1/events", show(500_000))[1]["accepted"] == 1
        hook.status = 200
        with serving(tmp_path, *options) as call:
            wait_until(lambda: 'webhook_total{outcome="delivered"} 1' in call("/metrics")[1], "the delivery")
    (body,) = hook.taken
    assert body["text"].startswith('Goals have shifted for "&lt;!channel&gt; &amp;  jaguar" in app default: ')
    assert body["alert"]["kind"] == "shift"
    assert body["alert"]["query"].isprintable()


def test_a_refusal_is_logged_once_without_the_url(tmp_path):
    with receiver(404) as hook, serving(tmp_path, "--data", tmp_path / "state", "--webhook", hook.url) as call:
        call("/v1/events", DRIFTING)
        log = wait_until(lambda: ": 404" in (text := (tmp_path / "serve.log").read_text()) and text, "the log")
    assert (hook.tries, "secret-path" in log, "jaguar" in log) == (1, False, False)
