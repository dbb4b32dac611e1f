"""The shares that another tool gave before its node came over."""

import base64
import json

import msgspec
import pytest

from agent.controllers import other_plugins
from agent.model import allocations, cards
from agent.node import kubelet, kubelet_api
from agent.prepare import capacity_check
from gpuslice.api import names, objects, records
from tests import builders
from tests.extender.helpers import World

A, B = (f"GPU-0000000{n}-1111-2222-3333-444444444444" for n in range(2))
READING = cards.Reading(tuple(records.Card(uuid, "A10", 8192, True) for uuid in (A, B)))
VISIBLE, HAMI = names.VISIBLE_DEVICES, "hami.io/vgpu-devices-allocated"
LIMITED = {VISIBLE: B, "CUDA_DEVICE_MEMORY_LIMIT_0": "3000m", "CUDA_DEVICE_SM_LIMIT": "30"}


def withhold(root, held, variables=(), annotations=(), *, serving=False, phase="Running"):
    paths = kubelet.Paths(root)
    paths.plugins.mkdir(exist_ok=True)
    answer = base64.b64encode(
        kubelet_api.ContainerAllocateResponse(envs=dict(variables)).SerializeToString()
    ).decode()
    entry = {"PodUID": "uid", "ContainerName": "c", "AllocResp": answer}
    entries = [entry | {"ResourceName": name, "DeviceIDs": {"0": ids}} for name, ids in held.items()]
    paths.checkpoint.write_text(
        json.dumps({"Data": {"PodDeviceEntries": entries, "RegisteredDevices": held}})
    )
    node = objects.Node(objects.Metadata("node", labels={names.MOVED: "true"}))
    node.status.allocatable.update(dict.fromkeys(held, "9" if serving else "0"))
    spec = objects.PodSpec([objects.Container("proxy"), objects.Container("c")])
    pod = objects.Pod(
        objects.Metadata("old", "team", "uid", annotations=dict(annotations)), spec, objects.PodStatus(phase)
    )
    unfinished = set() if pod.finished else {"uid"}
    others = other_plugins.OtherPlugins(
        paths, root / "memory", lambda: node, lambda: unfinished, pods=lambda: [pod]
    )
    return others.withhold(READING)


def ids(form, count=1):
    return [form.format(number) for number in range(count)]


@pytest.mark.parametrize("form", ["{}-3", "{}::3", "{}-_-3", "{}-memory-3", "{}"])
def test_a_card_that_is_served_is_left_out_whatever_follows_its_uuid(tmp_path, form):
    reading = withhold(tmp_path, {"example.com/vgpu": [form.format(A)]}, serving=True, phase="Succeeded")
    assert [card.uuid for card in reading.offered] == [B]


@pytest.mark.parametrize(
    ("held", "variables", "annotations", "expected"),
    [
        ({"nvidia.com/gpu": [f"{A}-3"]}, LIMITED, {HAMI: f";{B},NVIDIA,1,0:;"}, [(B, 3000, 30)]),
        (
            {"nvidia.com/gpu": [f"{A}-3"]},
            {},
            {HAMI: f";{A},NVIDIA,10,5:{B},NVIDIA,20,5:;"},
            [(A, 10, 5), (B, 20, 5)],
        ),
        (
            {"volcano.sh/vgpu-number": [f"{A}-0"], "volcano.sh/vgpu-memory": ids(A + "-memory-{}", 300)},
            LIMITED,
            {},
            [(B, 3000, 30)],
        ),
        (
            {"volcano.sh/gpu-memory": ids(A + "-{}", 5)},
            {VISIBLE: "1", "VOLCANO_GPU_ALLOCATED": "50"},
            {},
            [(B, 50, 0)],
        ),
        (
            {"aliyun.com/gpu-mem": ids(A + "-_-{}", 2)},
            {
                f"ALIYUN_COM_GPU_MEM_{key}": value
                for key, value in (("IDX", "1"), ("CONTAINER", "2"), ("DEV", "8"))
            },
            {},
            [(B, 2048, 0)],
        ),
        (
            {"elasticgpu.io/gpu-core": ids("0-{}", 25), "elasticgpu.io/gpu-memory": ids("0-{}", 256)},
            {},
            {"elasticgpu.io/container-c": "1"},
            [(B, 256, 25)],
        ),
        (
            {"elasticgpu.io/gpu-core": ids("0-{}", 200)},
            {},
            {"elasticgpu.io/container-c": "0,1"},
            [(A, 8192, 100), (B, 8192, 100)],
        ),
        ({"nvidia.com/gpu": [A]}, {VISIBLE: A}, {}, [(A, 8192, 100)]),
        ({"nvidia.com/gpu": [A]}, {}, {HAMI: f";{A},NVIDIA,1,0:;"}, [(A, 8192, 100)]),
        ({"example.com/nic": ["eth0"]}, {}, {}, []),
    ],
)
def test_each_tools_share_is_counted_until_its_pod_ends(tmp_path, held, variables, annotations, expected):
    reading = withhold(tmp_path, held, variables, annotations)
    assert [
        (card.uuid, share.memory_mib, share.core) for card in reading.offered for share in card.others
    ] == expected
    assert reading.left_out == ()
    assert withhold(tmp_path, held, variables, annotations, phase="Failed") == READING


@pytest.mark.parametrize(
    ("device", "annotations", "offered"),
    [
        (f"{A}::1", {}, [B]),
        (f"{A}-1", {}, []),
        (f"{A}-1", {HAMI: ";nonsense;"}, []),
        (f"{A}-1", {HAMI: f";{A},NVIDIA,-5,0:;"}, []),
    ],
)
def test_a_share_that_cannot_be_read_keeps_out_each_card_that_it_may_be_on(
    tmp_path, device, annotations, offered
):
    reading = withhold(tmp_path, {"nvidia.com/gpu": [device]}, {}, annotations)
    assert [card.uuid for card in reading.offered] == offered
    assert reading.left_out[0].reason.endswith("let pod team/old end, or delete it")


SHARED = records.Card(A, "A10", 8192, True, others=(records.OtherShare("team/old", "c", 6000),))


def test_the_extender_and_the_agent_grant_only_the_rest():
    world = World(builders.node("n", SHARED))
    assert world.refusal(builders.pod(builders.ask(2193)))
    world.place(builders.pod(builders.ask(2192)))
    forged = builders.bound(
        builders.pod(builders.ask(2193)), "n", records.Placement({"main": (records.Share(A, 2193),)})
    )
    with pytest.raises(allocations.Refusal, match="team/old"):
        capacity_check.grant(forged, "main", cards=[SHARED], pods=[], entries=[])


@pytest.mark.parametrize("card", [SHARED, msgspec.structs.replace(SHARED, healthy=False, problem="Xid 79")])
def test_the_first_release_takes_a_shared_card_for_unhealthy(card):
    text = records.encode(records.Inventory((card,)))
    assert json.loads(text)["cards"][0]["healthy"] is False
    assert records.decode(records.Inventory, text).cards == (card,)
