import types

from agent.node import events
from tests import fake_api


def test_after_a_timeout_the_next_events_fail_at_once(monkeypatch):
    """Otherwise a step with many Events would take so long that its loop counted as dead."""
    api, clock = fake_api.Server(), types.SimpleNamespace(now=0)
    monkeypatch.setattr(events, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    api.before = lambda _: setattr(clock, "now", clock.now + 30)
    api.fail(fake_api.CUT)
    reporter = events.Reporter(api.client, "node")
    assert [reporter.warn_node("Reason", "text") for _ in range(3)] == [False] * 3
    assert clock.now == 30
    api.recover()
    clock.now += 30
    assert reporter.warn_node("Reason", "text")
