"""The node's ResourceSlice, and the cards that other drivers publish."""

import types

import msgspec

from agent.dra import slices
from agent.model import cards
from agent.node.state import NodeState
from gpuslice.api import objects
from gpuslice.dra import resource_slices
from tests import builders, fake_api


def agent(api, tmp_path, pods=(), clock=lambda: 0):
    state = NodeState(types.SimpleNamespace(live=lambda: pods))
    state.node = builders.node("n")
    state.detected = cards.Reading(tuple(builders.card(f"GPU-{n}", healthy=n < 2) for n in range(3)))
    published = slices.Slices(api.client, "n", state, tmp_path / "drivers", clock)
    published.watch.synced.set()
    state.card_filters = [published.withhold]
    return published


def devices(published, api):
    published.publish()
    (found,) = api.items(resource_slices.PATH)
    return [device["name"] for device in found["spec"]["devices"]]


def test_the_healthy_cards_are_published_once_and_again_after_the_kubelet_has_deleted_them(tmp_path):
    api = fake_api.Server()
    published = agent(api, tmp_path)
    assert devices(published, api) == devices(published, api) == ["gpu-0", "gpu-1"]
    assert len(api.sent("create")) + len(api.sent("patch")) == 1
    api.remove(f"{resource_slices.PATH}/n-gpuslice.io")
    published.remove(objects.Object(objects.Metadata()))
    assert devices(published, api) == ["gpu-0", "gpu-1"]


def test_another_drivers_card_is_left_out_until_its_slice_and_its_pods_have_gone(tmp_path):
    api, now = fake_api.Server(), [0]
    pods = [msgspec.convert({"metadata": {}, "spec": {"resourceClaims": [{"name": "gpu"}]}}, objects.Pod)]
    published = agent(api, tmp_path, pods, lambda: now[0])
    device = {"name": "gpu-7", "attributes": {"uuid": {"string": "GPU-0"}, "index": {"int": 7}}}
    body = {"metadata": {"uid": "u"}, "spec": {"driver": "gpu.nvidia.com", "devices": [device]}}
    published.put(msgspec.convert(body, resource_slices.Slice))
    assert devices(published, api) == ["gpu-1"]
    published = agent(api, tmp_path, pods, lambda: now[0])  # a restart, after the slice has gone
    now[0] = slices.GRACE_SECONDS + 1
    assert devices(published, api) == ["gpu-1"]
    pods.clear()
    assert devices(published, api) == ["gpu-0", "gpu-1"]
