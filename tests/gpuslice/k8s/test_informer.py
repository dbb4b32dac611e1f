import http.server
import queue
import threading

import pytest
import tenacity

from gpuslice.api import objects
from gpuslice.k8s import informer, kube
from gpuslice.server import loops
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


@pytest.mark.parametrize(
    ("status", "message", "lists"),
    [(429, "busy", 1), (500, "etcd", 1), (503, "starting", 1), (504, "Too large resource version: 9", 2)],
)
def test_a_refused_watch_lists_again_only_if_it_must(watches, status, message, lists):
    api, mirror = fake_api.Server(), Recorder()
    api.fail(status, "watch", message=message, times=1)
    informer.Watch(api.client, THINGS, objects.Object, mirror).start()
    api.tell_watches(fake_api.BOOKMARK)
    assert (len(api.sent("list")), len(api.sent("watch"))) == (lists, 2)


def test_retry_after_is_a_least_pause_and_grows_with_jitter():
    def pause(attempt):
        state = tenacity.RetryCallState(None, None, (), {})
        state.attempt_number = attempt
        state.set_exception((kube.ApiError, kube.ApiError(429, "busy", 30), None))
        return loops.backoff(state)

    first, tenth = ([pause(attempt) for _ in range(200)] for attempt in (1, 10))
    assert 30 <= min(first) < max(first) <= 31
    assert min(tenth) >= 30
    assert 31 < max(tenth) <= 60


def test_the_retry_after_header_is_read():
    class Busy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 429 Busy\r\nRetry-After: 30\r\n\r\n")

    with http.server.HTTPServer(("127.0.0.1", 0), Busy) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        api = fake_api.Server()
        api.url = f"http://127.0.0.1:{server.server_port}"
        with pytest.raises(kube.ApiError) as raised:
            api.client.get(THINGS)
    assert raised.value.retry_after == 30
