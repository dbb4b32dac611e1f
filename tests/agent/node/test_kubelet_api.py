"""The stand-in kubelet shares these messages with the agent, so only bytes can show a wrong field number.

A field's first byte is its number times 8, plus 2 for a string or a message, which its length then follows.
"""

import pytest

from agent.node import kubelet_api as api

CASES = [
    (api.Empty(), b""),
    (
        api.RegisterRequest(
            version="v",
            endpoint="e",
            resource_name="r",
            options=api.DevicePluginOptions(pre_start_required=True),
        ),
        b"\x0a\x01v\x12\x01e\x1a\x01r\x22\x02\x08\x01",
    ),
    (api.ListAndWatchResponse(devices=[api.Device(ID="i", health="h")]), b"\x0a\x06\x0a\x01i\x12\x01h"),
    (
        api.AllocateRequest(container_requests=[api.ContainerAllocateRequest(devices_ids=["i", "j"])]),
        b"\x0a\x06\x0a\x01i\x0a\x01j",
    ),
    (
        api.AllocateResponse(
            container_responses=[
                api.ContainerAllocateResponse(
                    envs={"k": "v"},
                    mounts=[api.Mount(container_path="c", host_path="h", read_only=True)],
                    devices=[api.DeviceSpec(container_path="c", host_path="h", permissions="p")],
                    annotations={"x": "y"},
                    cdi_devices=[api.CDIDevice(name="n")],
                )
            ]
        ),
        b"\x0a\x2a"
        b"\x0a\x06\x0a\x01k\x12\x01v"
        b"\x12\x08\x0a\x01c\x12\x01h\x18\x01"
        b"\x1a\x09\x0a\x01c\x12\x01h\x1a\x01p"
        b"\x22\x06\x0a\x01x\x12\x01y"
        b"\x2a\x03\x0a\x01n",
    ),
    (api.PreStartContainerRequest(devices_ids=["i"]), b"\x0a\x01i"),
    (
        api.ListPodResourcesResponse(
            pod_resources=[
                api.PodResources(
                    name="p",
                    namespace="n",
                    containers=[
                        api.ContainerResources(
                            name="c", devices=[api.ContainerDevices(resource_name="r", device_ids=["i"])]
                        )
                    ],
                )
            ]
        ),
        b"\x0a\x13\x0a\x01p\x12\x01n\x1a\x0b\x0a\x01c\x12\x06\x0a\x01r\x12\x01i",
    ),
    (api.PluginInfo(type="t", name="n", supported_versions=["v"]), b"\x0a\x01t\x12\x01n\x22\x01v"),
    (api.RegistrationStatus(plugin_registered=True, error="e"), b"\x08\x01\x12\x01e"),
    (
        api.ClaimsRequest(claims=[api.Claim(namespace="s", uid="u", name="n")]),
        b"\x0a\x09\x0a\x01s\x12\x01u\x1a\x01n",
    ),
    (
        api.ClaimsResponse(
            claims=[
                api.ClaimResponse(
                    key="u",
                    value=api.NodePrepareResourceResponse(
                        devices=[api.PreparedDevice(request_names=["r"], pool_name="p", device_name="d")],
                        error="e",
                    ),
                )
            ]
        ),
        b"\x0a\x13\x0a\x01u\x12\x0e\x0a\x09\x0a\x01r\x12\x01p\x1a\x01d\x12\x01e",
    ),
]


@pytest.mark.parametrize(("message", "encoded"), CASES, ids=[type(case[0]).__name__ for case in CASES])
def test_field_numbers_are_the_kubelets(message, encoded):
    assert message.SerializeToString() == encoded
    assert type(message).FromString(encoded) == message


def test_the_cases_set_every_field_of_every_message():
    def fields_set(message):
        for field, value in message.ListFields():
            yield field.full_name
            if field.message_type and not field.message_type.GetOptions().map_entry:
                for inner in [value] if hasattr(value, "ListFields") else value:
                    yield from fields_set(inner)

    public = [kind for name, kind in vars(api).items() if not name.startswith("_")]
    descriptors = [kind.DESCRIPTOR for kind in public if hasattr(kind, "SerializeToString")]
    declared = {field.full_name for descriptor in descriptors for field in descriptor.fields}
    assert {name for message, _ in CASES for name in fields_set(message)} == declared
