"""The messages of the kubelet's device plugin, DRA and pod-resources APIs, as far as gpuslice uses them.

Names and field numbers are those of the api.proto files in k8s.io/kubelet. They are declared here
because the code that protoc generates refuses to load under a protobuf release older than its own.
"""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

API_VERSION = "v1beta1"
REGISTRATION = "v1beta1.Registration"
DEVICE_PLUGIN = "v1beta1.DevicePlugin"
POD_RESOURCES = "v1.PodResourcesLister"
PLUGIN_REGISTRATION = "pluginregistration.Registration"
DRA_PLUGIN = "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin"
HEALTHY = "Healthy"

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {str: _Field.TYPE_STRING, bool: _Field.TYPE_BOOL}
_pool = descriptor_pool.DescriptorPool()


def message_class(title: str, /, **fields: tuple[int, Any]) -> Any:
    """Each field is its number and its type: str, bool, a message, a `Sequence`, or a `Mapping` of str."""
    file = descriptor_pb2.FileDescriptorProto(name=title, syntax="proto3")
    message = file.message_type.add(name=title)
    for name, (number, kind) in fields.items():
        container = typing.get_origin(kind)
        item = typing.get_args(kind)[0] if container else kind
        label = _Field.LABEL_REPEATED if container else _Field.LABEL_OPTIONAL
        field = message.field.add(name=name, number=number, label=label, type=_Field.TYPE_MESSAGE)
        if container is Mapping:
            entry = message.nested_type.add(name=f"{name.title()}Entry", options={"map_entry": True})
            entry.field.add(name="key", number=1, type=_Field.TYPE_STRING)
            entry.field.add(name="value", number=2, type=_Field.TYPE_STRING)
            field.type_name = f".{title}.{entry.name}"
        elif item in _SCALARS:
            field.type = _SCALARS[item]
        else:
            field.type_name = f".{item.__name__}"
            file.dependency.append(item.__name__)
    _pool.AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(_pool.FindMessageTypeByName(title))


@typing.dataclass_transform(kw_only_default=True)
class _Declaration(type):
    """Turns a class statement into a protobuf class, while the type checker sees the declared fields."""

    def __new__(cls, title: str, bases: tuple[type, ...], body: dict[str, Any]) -> Any:
        declared = super().__new__(cls, title, bases, body)
        if not bases:
            return declared
        kinds = inspect.get_annotations(declared)
        return message_class(title, **{name: (body[name], kind) for name, kind in kinds.items()})


class Message(metaclass=_Declaration):
    FromString: ClassVar[Callable[[bytes], Self]]
    SerializeToString: ClassVar[Callable[[Self], bytes]]


def _number(field_number: int) -> Any:
    return field_number


class Empty(Message):
    pass


class DevicePluginOptions(Message):
    pre_start_required: bool = _number(1)


class RegisterRequest(Message):
    version: str = _number(1)
    endpoint: str = _number(2)
    resource_name: str = _number(3)
    options: DevicePluginOptions = _number(4)


class Device(Message):
    ID: str = _number(1)
    health: str = _number(2)


class ListAndWatchResponse(Message):
    devices: Sequence[Device] = _number(1)


class ContainerAllocateRequest(Message):
    devices_ids: Sequence[str] = _number(1)


class AllocateRequest(Message):
    container_requests: Sequence[ContainerAllocateRequest] = _number(1)


class Mount(Message):
    container_path: str = _number(1)
    host_path: str = _number(2)
    read_only: bool = _number(3)


class DeviceSpec(Message):
    container_path: str = _number(1)
    host_path: str = _number(2)
    permissions: str = _number(3)


class CDIDevice(Message):
    name: str = _number(1)


class ContainerAllocateResponse(Message):
    envs: Mapping[str, str] = _number(1)
    mounts: Sequence[Mount] = _number(2)
    devices: Sequence[DeviceSpec] = _number(3)
    annotations: Mapping[str, str] = _number(4)
    cdi_devices: Sequence[CDIDevice] = _number(5)


class AllocateResponse(Message):
    container_responses: Sequence[ContainerAllocateResponse] = _number(1)


class PreStartContainerRequest(Message):
    devices_ids: Sequence[str] = _number(1)


class ContainerDevices(Message):
    resource_name: str = _number(1)
    device_ids: Sequence[str] = _number(2)


class ContainerResources(Message):
    name: str = _number(1)
    devices: Sequence[ContainerDevices] = _number(2)


class PodResources(Message):
    name: str = _number(1)
    namespace: str = _number(2)
    containers: Sequence[ContainerResources] = _number(3)


class ListPodResourcesResponse(Message):
    pod_resources: Sequence[PodResources] = _number(1)


class PluginInfo(Message):
    type: str = _number(1)
    name: str = _number(2)
    supported_versions: Sequence[str] = _number(4)


class RegistrationStatus(Message):
    plugin_registered: bool = _number(1)
    error: str = _number(2)


class Claim(Message):
    namespace: str = _number(1)
    uid: str = _number(2)
    name: str = _number(3)


class ClaimsRequest(Message):
    """For NodePrepareResources and NodeUnprepareResources alike."""

    claims: Sequence[Claim] = _number(1)


class PreparedDevice(Message):
    request_names: Sequence[str] = _number(1)
    pool_name: str = _number(2)
    device_name: str = _number(3)


class NodePrepareResourceResponse(Message):
    devices: Sequence[PreparedDevice] = _number(1)
    error: str = _number(2)


class ClaimResponse(Message):
    """An entry of a map. An empty value is also the answer to NodeUnprepareResources."""

    key: str = _number(1)
    value: NodePrepareResourceResponse = _number(2)


class ClaimsResponse(Message):
    claims: Sequence[ClaimResponse] = _number(1)
