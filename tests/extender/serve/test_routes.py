import types

import msgspec
import pytest

from extender.serve import evictor, routes
from gpuslice.server import worker
from tests.builders import GI, ask, node, pod
from tests.extender.helpers import World


def client(not_ready=None):
    world = World(node("n", 4 * GI))
    service = types.SimpleNamespace(scheduler=world.scheduler, behind=lambda: not_ready)
    service.preemptor = evictor.Preemptor(None, world.scheduler, "test")
    return routes.create_app(service).test_client(), world


def candidates(asked):
    return {"Pod": msgspec.to_builtins(asked), "Nodes": None, "NodeNames": ["n"]}


def test_nothing_is_placed_until_the_ledger_has_caught_up():
    http, world = client(not_ready="still reading")
    assert http.post("/filter", json=candidates(pod(ask(GI)))).json == {"Error": "still reading"}
    assert http.post("/bind", json={"PodUID": "u", "Node": "n"}).json == {"Error": "still reading"}
    assert http.post("/prioritize", json=candidates(pod(ask(GI)))).status_code == 503
    assert world.used() == {}


def test_filter_and_prioritize_answer_in_the_schedulers_words():
    http, _ = client()
    assert http.post("/prioritize", json=candidates(pod(ask(GI)))).json == [{"Host": "n", "Score": 10}]
    assert http.post("/filter", json=candidates(pod(ask(GI)))).json["NodeNames"] == ["n"]
    refused = http.post("/filter", json=candidates(pod(ask(5 * GI)))).json
    assert refused["FailedAndUnresolvableNodes"] == {"n": "gpuslice: no card is large enough"}


@pytest.mark.parametrize("route", ["/filter", "/prioritize", "/bind", "/preempt"])
@pytest.mark.parametrize(
    "body", [b"", b"[]", b"{", b'{"Pod":7}', b"\xff", b'{"x":' + b"[" * 100_000], ids=range(6)
)
def test_a_malformed_body_gets_a_clear_error(route, body):
    answer = client()[0].post(route, data=body)
    assert answer.status_code == 400
    assert "not what a kube-scheduler" in answer.json["Error"]


def test_the_plain_handlers_answer_as_the_routes_do_and_leave_a_malformed_body_to_them():
    http, _ = client()
    plain = http.application.extensions[worker.PLAIN_HANDLERS]
    for mib, query in ((GI, ""), (5 * GI, ""), (5 * GI, "detail=true")):
        body = candidates(pod(ask(mib)))
        assert (
            plain["/filter"](msgspec.json.encode(body), query)
            == http.post(f"/filter?{query}", json=body).data
        )
    assert [plain[path](b'{"Pod":7}', "") for path in ("/filter", "/bind")] == [None, None]
