import msgspec

from extender.serve import cache_sync
from gpuslice.api import objects
from tests import fake_api

PODS = "/api/v1/namespaces/ns/pods"


def test_after_a_silence_nothing_is_answered_until_the_watch_has_brought_the_mark(monkeypatch):
    monkeypatch.setattr(cache_sync, "_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(cache_sync, "_SILENCE_SECONDS", 3600)
    api = fake_api.Server()
    api.put(PODS, {"metadata": {"name": "own"}})
    barrier = cache_sync.Barrier(api.client, objects.Metadata("own", "ns"))
    assert "catching up" in barrier.behind()
    api.after = lambda _: barrier.notice(msgspec.convert(api.get(f"{PODS}/own"), objects.Pod))
    assert [barrier.behind() for _ in range(3)] == [None] * 3
    assert len(api.sent("patch")) == 2
