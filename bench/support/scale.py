"""The large cluster that the speed benchmarks share: its nodes, and a mix of pods."""

import random
import statistics
import uuid
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from typing import Any, TypeVar

from deploy.local.artifacts import images
from gpuslice.api import names, records

T = TypeVar("T")
Manifest = dict[str, Any]

PODS = "/api/v1/namespaces/default/pods"
CARDS_PER_NODE = 8
_MODELS = (("NVIDIA A10", 24), ("NVIDIA A100-SXM4-80GB", 80), ("NVIDIA L4", 24), ("Tesla T4", 16))
_CLIENTS = 8


def node_name(number: int) -> str:
    return f"gpu-node-{number:05}"


def cards(number: int) -> tuple[records.Card, ...]:
    model, gib = _MODELS[number % len(_MODELS)]
    uuids = (uuid.uuid5(uuid.NAMESPACE_DNS, f"{index}.{number}") for index in range(CARDS_PER_NODE))
    return tuple(records.Card(f"GPU-{digits}", model, gib * 1024, healthy=True) for digits in uuids)


def node(number: int) -> Manifest:
    amounts = {"cpu": "96", "memory": "768Gi", "pods": "250", names.SLOT: "4096"}
    annotations = {names.INVENTORY: records.encode(records.Inventory(cards(number)))}
    name = node_name(number)
    return {
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}, "annotations": annotations},
        "status": {"capacity": amounts, "allocatable": amounts},
    }


def mixed_pod(rng: random.Random, name: str, *, shares_only: bool = False) -> Manifest:
    """One of some 60 shapes: mostly a part of a card, some whole cards, some two containers or one model."""
    kind = rng.random() * (0.8 if shares_only else 1)
    if kind < 0.5:
        gpu_limits = [
            {
                names.MEMORY: rng.choice(["1Gi", "2Gi", "4Gi", "6Gi"]),
                names.CORE: rng.choice(["0", "10", "25"]),
            }
        ]
    elif kind < 0.72:
        gpu_limits = [{names.PERCENT: rng.choice(["10", "20", "25", "50"])}]
    elif kind < 0.8:
        gpu_limits = [{names.MEMORY: rng.choice(["2Gi", "8Gi"])}, {names.MEMORY: "1Gi"}]
    else:
        gpu_limits = [{names.CARDS: rng.choice(["1", "1", "1", "2", "4"])}]
    large = rng.random() < 0.5
    host = {"cpu": "2" if large else "500m", "memory": "8Gi" if large else "2Gi"}
    containers = [
        {"name": f"c{n}", "image": images.NAME, "resources": {"limits": limits, "requests": limits | host}}
        for n, limits in enumerate(gpu_limits)
    ]
    annotations = {names.MODELS: "A10,L4"} if 0.5 <= kind < 0.56 else {}
    metadata = {"name": name, "namespace": "default", "labels": {"app": "bench"}, "annotations": annotations}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": containers}}


def claim_spec(memory: str, core: int) -> Manifest:
    capacity = {"requests": {"memory": memory, "core": str(core)}}
    request = {"name": "gpu", "exactly": {"deviceClassName": names.DRA_DRIVER, "capacity": capacity}}
    return {"devices": {"requests": [request]}}


def for_each(act: Callable[[T], object], items: Iterable[T]) -> None:
    with futures.ThreadPoolExecutor(_CLIENTS) as pool:
        for _ in pool.map(act, items):
            pass


def percentile(samples: Sequence[float], percent: int) -> float:
    return statistics.quantiles(samples, n=100, method="inclusive")[percent - 1]
