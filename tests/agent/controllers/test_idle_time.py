import pytest

from agent.controllers import idle_time
from gpuslice.api import usage_reports
from tests import builders
from tests.extender.helpers import policies

POD = builders.pod(builders.ask(1))


def idle_since(*samples, policy=(), granted_core=0, every=1):
    """Each is a percent of compute, None where the driver does not say, or `gone` for a card without data."""
    tracker = idle_time.Tracker(lambda: policies(*policy))
    for second, core in enumerate(samples):
        use = usage_reports.Use(
            "a", "", "uid", "main", 1, granted_core, 1, core or 0, core_known=core is not None
        )
        found = tracker.step(() if core == "gone" else (use,), {"uid": POD}, 100 + second * every)
    return found[0].idle_since


@pytest.mark.parametrize(
    ("samples", "options", "since"),
    [
        ((0, 4, 0), {}, 100),
        ((0, 5), {}, 0),
        ((0, 90, 0, 0), {}, 102),
        ((None, None), {}, 0),
        ((0, None, 0), {}, 102),
        ((0, "gone", 0), {}, 102),
        ((0, 0), {"every": 11}, 111),
        ((2,), {"granted_core": 10}, 0),
        ((15, 19), {"policy": ["idle: {below: 20%, for: 1h}"]}, 100),
        ((1,), {"policy": ["idle: {below: 1%, for: 1h}"]}, 0),
    ],
)
def test_a_share_is_idle_only_while_it_is_measured_as_low(samples, options, since):
    assert idle_since(*samples, **options) == since
