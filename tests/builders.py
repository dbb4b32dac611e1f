"""Small builders of the typed objects that the pure code works on."""

import itertools

import msgspec

from gpuslice.api import names, objects, records

GI = 1024
_serial = itertools.count()


def ask(mib=0, percent=0, core=0, **select):
    return records.Ask(mib, percent, core, records.Selector(**select))


def whole():
    return ask(percent=100, core=100)


def card(uuid, mib=24 * GI, model="NVIDIA A10", healthy=True, **more):
    return records.Card(uuid, model, mib, healthy, **more)


def node(name, *cards, labels=None, taints=(), allocatable=None):
    """A card may be given as its size alone."""
    cards = [card(f"{name}-{n}", given) if isinstance(given, int) else given for n, given in enumerate(cards)]
    annotations = {names.INVENTORY: records.encode(records.Inventory(tuple(cards)))}
    metadata = objects.Metadata(name=name, uid=f"uid-{name}", annotations=annotations, labels=labels or {})
    spec = objects.NodeSpec(taints=[objects.Taint("key", effect) for effect in taints])
    return objects.Node(
        metadata, spec, objects.NodeStatus(allocatable={names.SLOT: "99", **(allocatable or {})})
    )


def pod(
    *asks, name=None, namespace="default", labels=None, containers=None, roles=None, priority=0, **intent
):
    """An admitted pod. `roles` makes a container an `init` container or a `sidecar`."""
    containers = containers or {"main": asks}
    roles = roles or {}
    serial = next(_serial)
    spec = objects.PodSpec(priority=priority)
    for container in containers:
        restart = "Always" if roles.get(container) == "sidecar" else ""
        built = objects.Container(container, objects.Resources(limits={names.SLOT: "1"}), restart)
        (spec.init_containers if container in roles else spec.containers).append(built)
    record = records.Intent({key: tuple(asks) for key, asks in containers.items()}, **intent)
    metadata = objects.Metadata(
        name=name or f"pod-{serial}",
        namespace=namespace,
        uid=f"uid-{serial}",
        labels=labels or {},
        annotations={names.INTENT: records.encode(record)},
    )
    return objects.Pod(metadata, spec)


def bound(unbound, node_name, placement):
    """The pod as the API server has it after a Binding."""
    replace = msgspec.structs.replace
    text = placement if isinstance(placement, str) else records.encode(placement)
    annotations = {**unbound.metadata.annotations, names.PLACEMENT: text}
    return objects.Pod(
        replace(unbound.metadata, annotations=annotations), replace(unbound.spec, node_name=node_name)
    )
