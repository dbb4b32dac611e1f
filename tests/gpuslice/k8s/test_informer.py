import queue

from gpuslice.api import objects
from gpuslice.k8s import informer
from tests import fake_api

THINGS = "/api/v1/things"


def item(uid):
    return {"metadata": {"name": uid, "uid": uid}}


class Recorder(queue.Queue):
    def put(self, changed):
        super().put(f"put {changed.metadata.uid}")

    def remove(self, gone):
        super().put(f"remove {gone.metadata.uid}")


def test_a_cut_watch_resumes_and_an_expired_one_lists_again_and_notices_deletions(watches):
    api, mirror = fake_api.Server(), Recorder()

    def changes(count):
        return [mirror.get(timeout=300) for _ in range(count)]

    api.page_size = 1
    api.put(THINGS, item("a"), item("b"))
    listed = api.version
    informer.Watch(api.client, THINGS, objects.Object, mirror).start()
    assert changes(2) == ["put a", "put b"]
    api.put(THINGS, item("c"))
    assert changes(1) == ["put c"]

    api.put("/api/v1/others", item("x"))
    bookmarked = api.version
    api.tell_watches(fake_api.BOOKMARK)
    api.tell_watches(fake_api.CUT)
    api.remove(f"{THINGS}/a")
    assert changes(1) == ["remove a"]

    api.watching = False
    api.remove(f"{THINGS}/b")
    api.watching, listed_again = True, api.version
    api.tell_watches(410)
    assert changes(2) == ["put c", "remove b"]
    api.put(THINGS, item("d"))
    assert changes(1) == ["put d"]
    began = [int(request.query["resourceVersion"]) for request in api.sent("watch")]
    assert began == [listed, bookmarked, listed_again]
