from extender import catching_up
from gpuslice import objects


class Api:
    """Its watch delivers a write only while `flowing`."""

    def __init__(self):
        self.flowing, self.writes = False, 0
        self.barrier = catching_up.Barrier(self, objects.Metadata("own", "ns"))

    def annotate(self, path, annotations):
        self.writes += 1
        if self.flowing:
            self.barrier.notice(objects.Pod(objects.Metadata(annotations=annotations)))


def test_after_a_silence_nothing_is_answered_until_the_watch_has_brought_the_mark(monkeypatch):
    monkeypatch.setattr(catching_up, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(catching_up, "_SILENCE_SECONDS", 3600)
    api = Api()
    assert "catching up" in api.barrier.behind()
    api.flowing = True
    assert [api.barrier.behind() for _ in range(3)] == [None] * 3
    assert api.writes == 2
