"""The messages of the kubelet's device-plugin and pod-resources APIs, as far as gpuslice uses them.

Only field numbers and types travel, so the names are ours. Building the descriptors here spares
a code generator and generated files that are tied to one protobuf release.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

API_VERSION = "v1beta1"
REGISTRATION = "v1beta1.Registration"
DEVICE_PLUGIN = "v1beta1.DevicePlugin"
POD_RESOURCES = "v1.PodResourcesLister"
HEALTHY = "Healthy"

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {"string": _Field.TYPE_STRING, "bool": _Field.TYPE_BOOL}
_pool = descriptor_pool.DescriptorPool()


def _add_field(message: descriptor_pb2.DescriptorProto, name: str, number: int, kind: str) -> None:
    repeated = kind == "map" or kind.endswith("[]")
    kind = kind.removesuffix("[]")
    if kind == "map":
        entry = message.nested_type.add(name=f"{name.title()}Entry")
        entry.options.map_entry = True
        _add_field(entry, "key", 1, "string")
        _add_field(entry, "value", 2, "string")
        kind = f"{message.name}.{entry.name}"
    message.field.add(
        name=name,
        number=number,
        label=_Field.LABEL_REPEATED if repeated else _Field.LABEL_OPTIONAL,
        type=_SCALARS.get(kind, _Field.TYPE_MESSAGE),
        type_name=None if kind in _SCALARS else f".{kind}",
    )


def _message(title: str, /, **fields: tuple[int, str]) -> Any:
    """Each field is its number and one of: a scalar, an earlier message, either with `[]`, or `map`."""
    file = descriptor_pb2.FileDescriptorProto(name=title, syntax="proto3")
    message = file.message_type.add(name=title)
    for name, (number, kind) in fields.items():
        _add_field(message, name, number, kind)
    file.dependency.extend({kind.removesuffix("[]") for _, kind in fields.values()} - {"map", *_SCALARS})
    _pool.AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(_pool.FindMessageTypeByName(title))


Empty = _message("Empty")
Options = _message("Options", pre_start_required=(1, "bool"))
Registration = _message(
    "Registration",
    version=(1, "string"),
    endpoint=(2, "string"),
    resource=(3, "string"),
    options=(4, "Options"),
)
Device = _message("Device", id=(1, "string"), health=(2, "string"))
DeviceList = _message("DeviceList", devices=(1, "Device[]"))
DeviceIds = _message("DeviceIds", ids=(1, "string[]"))
AllocateRequest = _message("AllocateRequest", containers=(1, "DeviceIds[]"))
Mount = _message("Mount", container_path=(1, "string"), host_path=(2, "string"), read_only=(3, "bool"))
DeviceSpec = _message(
    "DeviceSpec", container_path=(1, "string"), host_path=(2, "string"), permissions=(3, "string")
)
CdiDevice = _message("CdiDevice", name=(1, "string"))
Answer = _message(
    "Answer",
    variables=(1, "map"),
    mounts=(2, "Mount[]"),
    devices=(3, "DeviceSpec[]"),
    annotations=(4, "map"),
    cdi_devices=(5, "CdiDevice[]"),
)
AllocateResponse = _message("AllocateResponse", containers=(1, "Answer[]"))

HeldDevices = _message("HeldDevices", resource=(1, "string"), ids=(2, "string[]"))
ListedContainer = _message("ListedContainer", name=(1, "string"), devices=(2, "HeldDevices[]"))
ListedPod = _message(
    "ListedPod", name=(1, "string"), namespace=(2, "string"), containers=(3, "ListedContainer[]")
)
PodList = _message("PodList", pods=(1, "ListedPod[]"))
