"""The webhook warns of a card's size exactly when the extender would let the pod wait."""

import json

import msgspec
import pytest

from extender.allocator import snapshots
from gpuslice.api import objects
from policies.api import policy_set, schema
from tests import builders
from tests.webhook import helpers
from webhook.serve import card_cache, reviews

GI = builders.GI
NODE = builders.node("n", 16 * GI, labels={"pool": "a"})


def reserve(**match):
    return schema.CardPolicy(name="r", reserve=512, match=schema.CardMatch(**match))


def require(**bounds):
    return schema.PlacementPolicy(name="p", require=schema.Require(**bounds))


def warnings(catalog, policies, memory="1Gi"):
    review = helpers.review(helpers.pod(helpers.container(memory=memory)))
    answer = reviews.answer(review, policy_set.PolicySet(policies), catalog)
    return json.loads(answer)["response"].get("warnings", [])


def is_placed(policies, memory):
    in_force = policy_set.PolicySet(policies)
    pod = msgspec.convert(helpers.admit(helpers.pod(helpers.container(memory=memory)), in_force), objects.Pod)
    planner = snapshots.Snapshot(lambda: in_force)
    planner.ledger.put_node(NODE)
    return planner.hold(pod, planner.demand(pod), "n") is not None


@pytest.fixture
def catalog():
    catalog = card_cache.CardCache()
    catalog.put(NODE)
    return catalog


@pytest.mark.parametrize(
    ("policies", "memory", "waits"),
    [
        ([require(min_memory=16 * GI)], "1Gi", False),
        ([require(min_memory=16 * GI), reserve()], "1Gi", True),
        ([require(min_memory=16 * GI), reserve(node_labels={"pool": "a"})], "1Gi", True),
        ([require(min_memory=16 * GI), reserve(node_labels={"pool": "b"})], "1Gi", False),
        ([require(min_memory=16 * GI), reserve(uuids=("n-0",))], "1Gi", True),
        ([require(max_memory=16 * GI - 512), reserve()], "1Gi", False),
        ([reserve()], "16Gi", True),
        ([reserve()], "15872Mi", False),
    ],
)
def test_both_judge_the_size_after_the_reserve(catalog, policies, memory, waits):
    assert is_placed(policies, memory) != waits
    found = warnings(catalog, policies, memory)
    assert ["15872Mi after its reserve" in warning for warning in found] == [True] * waits


def test_the_warning_follows_policies_and_node_labels(catalog):
    policies = [require(min_memory=16 * GI), reserve(node_labels={"pool": "a"})]
    assert warnings(catalog, policies)
    assert not warnings(catalog, policies[:1])
    assert warnings(catalog, policies)
    catalog.put(builders.node("n", 16 * GI, labels={"pool": "b"}))
    assert not warnings(catalog, policies)
