"""The fields of pods and nodes that the commands read, beyond those that the servers read."""

import msgspec

from gpuslice.api import objects


class Metadata(objects.Metadata):
    creation_timestamp: str = ""


class PodStatus(objects.PodStatus):
    message: str = ""
    conditions: tuple[objects.Condition, ...] = ()


class Pod(objects.Pod):
    metadata: Metadata = msgspec.field(default_factory=Metadata)
    status: PodStatus = msgspec.field(default_factory=PodStatus)


class Address(objects.Fields):
    type: str = ""
    address: str = ""


class NodeStatus(objects.NodeStatus):
    addresses: tuple[Address, ...] = ()
    conditions: tuple[objects.Condition, ...] = ()


class Node(objects.Node):
    status: NodeStatus = msgspec.field(default_factory=NodeStatus)
