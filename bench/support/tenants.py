"""Admitted pods of the benchmarks' mix, and placements that fill a large cluster with them."""

import functools
import random
import uuid
from collections.abc import Iterator
from typing import Any

import jsonpatch
import msgspec

from bench.support import scale
from gpuslice.api import names, pod_allocations, records
from policies.api import policy_set
from webhook.model import pods
from webhook.mutate import admission


def admitted(rng: random.Random, name: str, *, shares_only: bool = False) -> scale.Manifest:
    pod = _admit(msgspec.json.encode(scale.mixed_pod(rng, "", shares_only=shares_only)))
    metadata = {"name": name, "uid": str(uuid.UUID(int=rng.getrandbits(128)))}
    return {**pod, "metadata": pod["metadata"] | metadata}


@functools.cache
def _admit(text: bytes) -> Any:
    decision = admission.decide(msgspec.json.decode(text, type=pods.Pod), "default", policy_set.PolicySet())
    return jsonpatch.apply_patch(msgspec.json.decode(text), decision.patch)


def bound(rng: random.Random, nodes: int, count: int) -> Iterator[scale.Manifest]:
    """Scattered at random, so that nearly no two nodes are alike. Each tenth node stays empty."""
    cards = [scale.cards(number) for number in range(nodes)]
    free = {
        card.uuid: (card.memory_mib, pod_allocations.WHOLE_CORE)
        for node_cards in cards
        for card in node_cards
    }
    occupied = [number for number in range(nodes) if number % 10 != 9]
    made = 0
    while made < count:
        pod = admitted(rng, f"tenant-{made}", shares_only=True)
        intent = records.decode(records.Intent, pod["metadata"]["annotations"][names.INTENT])
        number = rng.choice(occupied)
        card = rng.choice(cards[number])
        shares: dict[str, tuple[records.Share, ...]] = {
            name: (
                records.Share(
                    card.uuid, want.memory_mib or card.memory_mib * want.memory_percent // 100, want.core
                ),
            )
            for name, (want,) in intent.containers.items()
        }
        memory, core = free[card.uuid]
        left = (
            memory - sum(share.memory_mib for (share,) in shares.values()),
            core - sum(share.core for (share,) in shares.values()),
        )
        if min(left) >= 0:
            free[card.uuid] = left
            made += 1
            annotations = pod["metadata"]["annotations"] | {
                names.PLACEMENT: records.encode(records.Placement(shares))
            }
            metadata = pod["metadata"] | {"annotations": annotations}
            yield {**pod, "metadata": metadata, "spec": pod["spec"] | {"nodeName": scale.node_name(number)}}
