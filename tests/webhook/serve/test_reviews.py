"""Whatever is posted gets a verdict."""

import json

import pytest

from tests.webhook import helpers
from webhook.mutate import admission
from webhook.serve import reviews, routes

GPU_POD = helpers.pod(helpers.container(core=5))
PLAIN_POD = helpers.pod(helpers.container())


def post(body: bytes):
    reply = routes.create(lambda: helpers.NO_POLICIES).test_client().post(routes.PATH, data=body)
    assert reply.status_code == 200
    assert (reply.json["apiVersion"], reply.json["kind"]) == ("admission.k8s.io/v1", "AdmissionReview")
    return reply.json["response"]


def test_the_answer_carries_the_uid_and_a_json_patch():
    response = post(helpers.review(GPU_POD, uid="abc"))
    assert (response["uid"], response["allowed"], response["patchType"]) == ("abc", True, "JSONPatch")


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b'{"request": null}', b'{"request": {"uid": "\xff"}}', b'{"a":' + b"[" * 100_000],
    ids=["empty", "cut short", "a list", "no request", "not UTF-8", "deep"],
)
def test_what_is_not_a_review_is_refused(body):
    response = post(body)
    assert not response["allowed"]
    assert "not an AdmissionReview" in response["status"]["message"]


def test_an_oversized_review_is_refused_with_the_limit():
    assert "8 MiB" in post(b" " * (reviews.MAX_BYTES + 1))["status"]["message"]


@pytest.mark.parametrize(
    "request_fields", [{"operation": "UPDATE"}, {"kind": {"kind": "Binding"}}, {"subResource": "status"}]
)
def test_only_new_pods_are_changed(request_fields):
    assert post(helpers.review(GPU_POD, **request_fields)) == {"uid": "review-1", "allowed": True}


@pytest.mark.parametrize("pod", [None, {}, {"spec": {"containers": None}}, {"spec": {"containers": "app"}}])
def test_an_odd_pod_without_a_gpu_is_left_to_the_api_server(pod):
    response = post(helpers.review(pod))
    assert response["allowed"]
    assert "patch" not in response


def test_an_unreadable_gpu_pod_is_refused():
    assert "labels" in helpers.refusal(GPU_POD | {"metadata": {"labels": 7}})


def test_a_bug_stops_gpu_pods_only(monkeypatch, caplog):
    monkeypatch.setattr(admission, "decide", lambda *_, **__: 1 / 0)
    assert "log" in helpers.refusal(GPU_POD)
    assert post(helpers.review(PLAIN_POD))["allowed"]
    assert "ZeroDivisionError" in caplog.text


def test_the_runtime_class_goes_only_on_gpu_pods_that_name_none():
    def added(pod):
        answer = json.loads(reviews.answer(helpers.review(pod), helpers.NO_POLICIES, runtime_class="nvidia"))
        return [
            operation["value"]
            for operation in helpers.patch_of(answer["response"])
            if "runtimeClass" in operation["path"]
        ]

    own = GPU_POD | {"spec": GPU_POD["spec"] | {"runtimeClassName": "kata"}}
    assert [added(body) for body in (GPU_POD, PLAIN_POD, own)] == [["nvidia"], [], []]
