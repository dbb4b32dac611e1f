"""The kubelet's messages, declared a second time for the stand-in kubelet. The agent uses `kubelet_api`."""

from collections.abc import Mapping, Sequence
from typing import Any

from agent.node.kubelet_api import API_VERSION as API_VERSION
from agent.node.kubelet_api import DEVICE_PLUGIN as DEVICE_PLUGIN
from agent.node.kubelet_api import HEALTHY as HEALTHY
from agent.node.kubelet_api import POD_RESOURCES as POD_RESOURCES
from agent.node.kubelet_api import REGISTRATION as REGISTRATION
from agent.node.kubelet_api import DevicePluginOptions, Mount, message_class
from agent.node.kubelet_api import Empty as Empty

_Many: Any = Sequence

Options = DevicePluginOptions
Registration = message_class(
    "Registration", version=(1, str), endpoint=(2, str), resource=(3, str), options=(4, DevicePluginOptions)
)
Device = message_class("FirstDevice", id=(1, str), health=(2, str))
DeviceList = message_class("DeviceList", devices=(1, _Many[Device]))
DeviceIds = message_class("DeviceIds", ids=(1, _Many[str]))
AllocateRequest = message_class("FirstAllocateRequest", containers=(1, _Many[DeviceIds]))
Answer = message_class(
    "Answer",
    variables=(1, Mapping[str, str]),
    mounts=(2, _Many[Mount]),
    annotations=(4, Mapping[str, str]),
)
AllocateResponse = message_class("FirstAllocateResponse", containers=(1, _Many[Answer]))
HeldDevices = message_class("HeldDevices", resource=(1, str), ids=(2, _Many[str]))
ListedContainer = message_class("ListedContainer", name=(1, str), devices=(2, _Many[HeldDevices]))
ListedPod = message_class(
    "ListedPod", name=(1, str), namespace=(2, str), containers=(3, _Many[ListedContainer])
)
PodList = message_class("PodList", pods=(1, _Many[ListedPod]))
