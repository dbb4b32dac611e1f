import json
import queue

import msgspec

from gpuslice import kube, objects, watching


def item(uid, version):
    return {"metadata": {"name": uid, "uid": uid, "resourceVersion": version}}


class ScriptedApi:
    """Answers lists and watches from a script, and notes where each watch began."""

    def __init__(self, pages, watches):
        self.pages, self.watches, self.began = pages, watches, []

    def read(self, path, kind, query):
        return msgspec.json.decode(json.dumps(self.pages.pop(0)), type=kind)

    def lines(self, path, query, silence_seconds):
        self.began.append(query["resourceVersion"])
        for step in self.watches.pop(0) if self.watches else ():
            if isinstance(step, Exception):
                raise step
            yield json.dumps({"type": step[0], "object": step[1]}).encode()


class Recorder(queue.Queue):
    def put(self, changed):
        super().put(f"put {changed.metadata.uid}")

    def remove(self, gone):
        super().put(f"remove {gone.metadata.uid}")


def test_a_cut_watch_resumes_and_an_expired_one_lists_again_and_notices_deletions():
    api = ScriptedApi(
        pages=[
            {"metadata": {"resourceVersion": "5", "continue": "more"}, "items": [item("a", "1")]},
            {"metadata": {"resourceVersion": "5"}, "items": [item("b", "2")]},
            {"metadata": {"resourceVersion": "20"}, "items": [item("c", "6")]},
        ],
        watches=[
            [("ADDED", item("c", "6")), ("BOOKMARK", item("", "9")), kube.ApiError(0, "cut")],
            [("DELETED", item("a", "10")), ("ERROR", {"code": 410, "message": "too old"})],
            [("ADDED", item("d", "21"))],
        ],
    )
    mirror = Recorder()
    watch = watching.Watch(api, "/things", objects.Object, mirror).start()
    changes = [mirror.get(timeout=300) for _ in range(7)]
    watch.stop()
    assert changes == ["put a", "put b", "put c", "remove a", "put c", "remove b", "put d"]
    assert api.began[:3] == ["5", "9", "20"]
