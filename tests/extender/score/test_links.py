import json

import pytest

from gpuslice.api import names, records
from tests.builders import card, node, pod, whole
from tests.extender.helpers import World


def machine(name, *groups):
    return node(name, *(card(f"{name}-{n}", nvlink=group) for n, group in enumerate(groups)))


@pytest.mark.parametrize("strategy", ["least-waste", "binpack", "spread"])
def test_a_node_with_linked_cards_is_chosen_over_one_that_packs_better(strategy):
    machines = machine("plain", None, None), machine("linked", None, 0, 0), machine("wide", *[None] * 8)
    world = World(*machines, policy=f"strategy: {strategy}")
    assert sorted(world.cards_for(pod(whole(), whole()))) == ["linked-1", "linked-2"]
    assert world.place(pod(whole(), whole())).node != "linked"


def test_a_pod_that_requires_links_waits_rather_than_take_other_cards():
    linked = pod(whole(), whole(), linked=True)
    assert World(machine("n", 0, 1, None)).refusal(linked) == "too few suitable cards are joined by NVLink"
    world = World(machine("n", 0, 0, 1, 1))
    for uuid in ("n-0", "n-2"):
        world.place(pod(whole(), select=records.Selector(uuids=(uuid,))))
    assert world.refusal(linked) == "the cards with room are not joined by NVLink"


def test_the_first_release_finds_no_card_for_a_pod_that_requires_links():
    record = json.loads(pod(whole(), whole(), linked=True).metadata.annotations[names.INTENT])
    del record["linked"]  # as it skips a key that it does not know
    as_read = pod(whole(), whole())
    as_read.metadata.annotations[names.INTENT] = json.dumps(record)
    assert not World(machine("n", None, None)).filter(as_read).nodes
