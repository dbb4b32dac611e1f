"""How each kind of node is recognised and answered. The specs have the shape that NVIDIA's toolkit writes."""

import json
import os
import shutil

import jsonschema
import msgspec
import pytest
import referencing
import yaml

from agent.handover import cdi, injector, node_facts
from agent.model import allocations, cards, container_edits
from deploy.local import messages
from deploy.local.artifacts import tools
from gpuslice.api import records

DRIVER = "580.95.05"
A = records.Card("GPU-a", "NVIDIA A10", 4096, True, minor=3)
B = records.Card("GPU-b", "NVIDIA A10", 4096, True, minor=0)
VOID = "NVIDIA_VISIBLE_DEVICES=void"
GKE_DIR = "/home/kubernetes/bin/nvidia"


def device_nodes(*names, root="/run/nvidia/driver"):
    return [{"path": f"/dev/{name}", "hostPath": f"{root}/dev/{name}"} for name in names]


def common(version):
    library = f"/usr/lib/libcuda.so.{version}"
    return {
        "env": [VOID],
        "hooks": [{"hookName": "createContainer", "path": "/usr/bin/hook", "args": ["hook", "ldcache"]}],
        "mounts": [{"hostPath": library, "containerPath": library, "options": ["ro", "rbind"]}],
    }


def own_spec(*served, version=DRIVER):
    devices = [
        {"name": name, "containerEdits": {"deviceNodes": device_nodes(f"nvidia{card.minor}", "dri/card1")}}
        for index, card in enumerate(served or (A, B))
        for name in (index, card.uuid)
    ]
    shared = common(version) | {"deviceNodes": device_nodes("nvidiactl", "nvidia-uvm")}
    return {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices, "containerEdits": shared}


def management_spec(*minors, version=DRIVER):
    names = [f"nvidia{minor}" for minor in minors or (0, 3)]
    every = device_nodes(*names, "nvidiactl", "nvidia-uvm", "nvidia-caps/nvidia-cap1")
    return {
        "cdiVersion": "0.5.0",
        "kind": "management.nvidia.com/gpu",
        "devices": [{"name": "all", "containerEdits": {"deviceNodes": every}}],
        "containerEdits": common(version),
    }


class Machine:
    def __init__(self, root):
        self.root, self.cards, self.restarts = root, (A, B), 0
        self.ours = root / "run/cdi" / cdi.OWN_FILE
        for name in ("nvidiactl", "nvidia-uvm"):
            self.write(f"dev/{name}", "")

    def write(self, path, content):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        dump = json.dumps if path.endswith(".json") else yaml.safe_dump
        (self.root / path).write_text(content if isinstance(content, str) else dump(content))

    def start(self, forced="", driver_dir=""):
        def restart():
            self.restarts += 1

        seen = node_facts.Node([self.root / "etc/cdi", self.root / "run/cdi"], driver_dir, DRIVER, self.root)
        self.handover = injector.Handover(seen, forced, restart)
        self.left_out()
        return self.handover

    def left_out(self):
        self.handover.before_start(allocations.NOTHING)  # looks at the node now, and not within a second
        reading = self.handover.withhold(cards.Reading(self.cards))
        return {entry.uuid: entry.reason for entry in reading.left_out}

    def grant(self, *given):
        shares = tuple(records.Share(card.uuid, 100) for card in given)
        return allocations.decode(
            allocations.encode(self.handover.equip(allocations.Grant(container="c", shares=shares)))
        )

    def answer(self, *given):
        return self.grant(*given).edits


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def paths(found):
    return [(edit.container_path, edit.host_path) for edit in found]


@pytest.mark.parametrize("file", ["etc/cdi/nvidia.json", "run/cdi/nvidia.yaml"])
def test_the_nodes_own_spec_comes_first(machine, file):
    machine.write(file, own_spec())
    machine.write("run/cdi/management.yaml", management_spec())
    assert machine.start().mode == "cdi"
    assert machine.answer(B, A) == container_edits.ContainerEdits(
        cdi_devices=("nvidia.com/gpu=GPU-b", "nvidia.com/gpu=GPU-a")
    )
    assert machine.answer() == container_edits.ContainerEdits(cdi_devices=("gpuslice.io/gpu=none",))


@pytest.mark.parametrize(
    ("files", "why"),
    [
        ({"etc/cdi/a.yaml": own_spec(A)}, "defines nvidia.com/gpu=GPU-b"),
        ({"etc/cdi/a.yaml": own_spec(version="550.1.2")}, "is for driver 550.1.2, and the node runs 580"),
        ({"etc/cdi/a.yaml": own_spec(), "etc/cdi/b.json": own_spec(B)}, "two in one directory"),
        ({"etc/cdi/a.yaml": own_spec(), "run/cdi/a.yaml": own_spec(version="550.1.2")}, "is for driver 550"),
    ],
)
def test_a_card_that_the_nodes_spec_cannot_give_is_left_out_unless_the_operators_can(machine, files, why):
    for path, content in files.items():
        machine.write(path, content)
    assert machine.start().mode == "cdi"
    assert why in machine.left_out()["GPU-b"]
    with pytest.raises(allocations.Refusal, match=why):
        machine.grant(B)
    machine.write("run/cdi/management.yaml", management_spec())
    assert (machine.left_out(), machine.handover.mode) == ({}, "operator")


def test_no_container_starts_without_the_driver_while_the_nodes_spec_is_away(machine):
    machine.write("run/cdi/nvidia.yaml", own_spec())
    machine.start()
    shutil.rmtree(machine.root / "run")
    assert (len(machine.left_out()), machine.handover.mode) == (2, "cdi")


def test_files_that_are_no_specs_are_skipped_and_a_forced_mode_names_the_way_back(machine):
    for path, content in {"a.yaml": "devices: [", "b.json": "[]", "c.txt": own_spec()}.items():
        machine.write(f"etc/cdi/{path}", content)
    assert (machine.start().mode, machine.left_out()) == ("envvar", {})
    assert machine.start("cdi").detected == "envvar"
    assert "set the chart value agent.handover to auto" in machine.left_out()["GPU-b"]


def test_the_groups_that_may_open_the_device_nodes_are_kept(machine):
    spec = management_spec() | {"cdiVersion": "0.7.0"}
    spec["devices"][0]["containerEdits"]["additionalGids"] = [44]
    machine.write("run/cdi/management.yaml", spec)
    machine.start()
    assert json.loads(machine.ours.read_text())["containerEdits"]["additionalGids"] == [44]


def test_on_gke_an_agent_that_came_before_unified_memory_offers_nothing_and_starts_again(machine):
    machine.write("usr/local/nvidia/lib64/libcuda.so.1", "")
    (machine.root / "dev/nvidia-uvm").unlink()
    machine.start(driver_dir=GKE_DIR)
    assert "no /dev/nvidia-uvm" in machine.left_out()["GPU-a"]
    assert machine.restarts


@pytest.mark.parametrize("forced", ["", "envvar"])
def test_a_card_that_the_nodes_spec_gives_as_another_device_is_left_out(machine, forced):
    machine.write("etc/cdi/a.yaml", own_spec(A, msgspec.structs.replace(B, minor=3)))
    assert (machine.start(forced).mode, list(machine.left_out())) == (forced or "cdi", ["GPU-b"])
    assert "GPU-b as /dev/nvidia3, and the driver has it as /dev/nvidia0" in machine.left_out()["GPU-b"]
    every = own_spec()
    every["containerEdits"]["deviceNodes"] += device_nodes("nvidia3")
    machine.write("etc/cdi/a.yaml", every)
    assert "GPU-b as /dev/nvidia0, /dev/nvidia3" in machine.left_out()["GPU-b"]


def test_a_failed_card_that_the_spec_lacks_does_not_change_the_mode(machine):
    machine.cards = (A, msgspec.structs.replace(B, healthy=False))
    machine.write("etc/cdi/nvidia.yaml", own_spec(A))
    assert (machine.start().mode, machine.left_out()) == ("cdi", {})


def test_the_operators_spec_is_split_into_one_device_for_each_card(machine):
    machine.write("run/cdi/management.yaml", management_spec())
    assert machine.start().mode == "operator"
    assert machine.answer(A) == container_edits.ContainerEdits(cdi_devices=("gpuslice.io/gpu=GPU-a",))
    assert json.loads(machine.ours.read_text()) == {
        "cdiVersion": "0.5.0",
        "kind": "gpuslice.io/gpu",
        "devices": [
            {"name": "none", "containerEdits": {"env": [VOID]}},
            {"name": "GPU-a", "containerEdits": {"env": [VOID], "deviceNodes": device_nodes("nvidia3")}},
            {"name": "GPU-b", "containerEdits": {"env": [VOID], "deviceNodes": device_nodes("nvidia0")}},
        ],
        "containerEdits": common(DRIVER) | {"deviceNodes": device_nodes("nvidiactl", "nvidia-uvm")},
    }


def test_only_the_card_that_the_operators_spec_lacks_is_left_out(machine):
    machine.write("run/cdi/management.yaml", management_spec(3))
    machine.start()
    assert list(machine.left_out()) == ["GPU-b"]
    assert "toolkit pod must be restarted" in machine.left_out()["GPU-b"]


def test_our_spec_is_back_before_a_container_starts_and_none_starts_without_it(machine):
    machine.write("run/cdi/management.yaml", management_spec())
    handover, grant, before = machine.start(), machine.grant(A), machine.ours.read_text()
    shutil.rmtree(machine.root / "run")
    with pytest.raises(allocations.Refusal, match=r"defines management\.nvidia\.com/gpu=all"):
        handover.before_start(grant)
    assert (handover.mode, len(machine.left_out())) == ("operator", 2)
    machine.write("run/cdi/management.yaml", management_spec())
    handover.before_start(grant)
    assert (machine.ours.read_text(), machine.left_out()) == (before, {})


def test_our_spec_follows_its_source_in_any_mode_and_never_names_another_driver(machine):
    machine.write("run/cdi/management.yaml", management_spec())
    machine.start("envvar")
    assert DRIVER in machine.ours.read_text()
    machine.write("run/cdi/management.yaml", management_spec(version="550.1.2"))
    machine.left_out()
    assert not machine.ours.exists()


def test_a_spec_that_cannot_be_written_leaves_the_cards_out(machine):
    machine.write("etc/cdi/management.yaml", management_spec())
    machine.write("run/cdi", "a file")
    machine.start()
    assert "cannot write" in machine.left_out()["GPU-a"]


@pytest.fixture(scope="module")
def validator():
    try:
        package = tools.debian_package("golang-tags.cncf-container-device-interface-dev", suite="trixie")
    except messages.Unavailable as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(str(error))
    schema, definitions = (
        json.loads(next(package.rglob(f"schema/{name}")).read_text()) for name in ("schema.json", "defs.json")
    )
    resource = referencing.jsonschema.DRAFT7.create_resource(definitions)
    return jsonschema.Draft7Validator(
        schema, registry=referencing.Registry().with_resource("defs.json", resource)
    )


@pytest.mark.parametrize("source", [own_spec(), management_spec()], ids=["cdi", "operator"])
def test_our_spec_passes_the_published_schema(machine, validator, source):
    machine.write("etc/cdi/source.yaml", source)
    machine.start()
    ours = json.loads(machine.ours.read_text())
    validator.validate(ours)
    del ours["devices"][1]["containerEdits"]["deviceNodes"][0]["path"]
    assert not validator.is_valid(ours)


@pytest.mark.parametrize("vulkan", [False, True])
def test_gke_gets_device_nodes_and_the_drivers_directory(machine, vulkan):
    assert machine.start(driver_dir=GKE_DIR).mode == "gke"
    assert "has no lib64/libcuda.so" in machine.left_out()["GPU-a"]
    machine.write("usr/local/nvidia/lib64/libcuda.so.1", "")
    if vulkan:
        machine.write("usr/local/nvidia/vulkan/icd.d/nvidia_icd.json", "")
    mounts = [container_edits.Mount("/usr/local/nvidia", GKE_DIR, True)]
    mounts += [container_edits.Mount("/etc/vulkan/icd.d", f"{GKE_DIR}/vulkan/icd.d", True)] * vulkan
    shared = [(path, path) for path in ("/dev/nvidiactl", "/dev/nvidia-uvm")]
    assert list(machine.answer(A).mounts) == list(machine.answer().mounts) == mounts
    assert paths(machine.answer(A).devices) == [("/dev/nvidia3", "/dev/nvidia3"), *shared]
    assert paths(machine.answer().devices) == shared


def test_the_variable_comes_with_mounts_and_with_devices_below_the_operators_root(machine):
    ready = "run/nvidia/validations/driver-ready"
    machine.write(ready, "IS_HOST_DRIVER=false\nNVIDIA_DEV_ROOT=/run/nvidia/driver\nDEV_ROOT_CTR_PATH=/x\n")
    assert machine.start().mode == "envvar"
    (machine.root / ready).unlink()
    found = allocations.all_edits(machine.grant(B))
    assert paths(found.devices) == [
        (f"/dev/{name}", f"/run/nvidia/driver/dev/{name}") for name in ("nvidia0", "nvidiactl", "nvidia-uvm")
    ]
    assert paths(found.mounts) == [("/var/run/nvidia-container-devices/GPU-b", "/dev/null")]
    assert dict(found.env)["NVIDIA_VISIBLE_DEVICES"] == dict(found.env)["GPUSLICE_CARDS"] == "GPU-b"


def test_a_card_without_a_device_node_gets_no_device_of_the_machine(machine):
    machine.cards = (msgspec.structs.replace(A, minor=None),)
    machine.start()
    assert machine.answer(A).devices == ()


def test_a_holders_own_container_gets_nothing(machine):
    holder = machine.start().equip(allocations.Grant(shares=(records.Share(A.uuid, 1),), for_another=True))
    assert allocations.all_edits(holder) == container_edits.ContainerEdits(
        env=(("NVIDIA_VISIBLE_DEVICES", "void"),)
    )


def test_a_saved_answer_that_now_names_another_card_starts_no_container(machine):
    machine.start()
    one, both = machine.grant(A), machine.grant(A, B)
    machine.cards = (msgspec.structs.replace(A, minor=0), msgspec.structs.replace(B, minor=3))
    after_reboot = machine.start()
    after_reboot.before_start(both)
    with pytest.raises(
        allocations.Refusal, match="was given /dev/nvidia3, and its cards are now /dev/nvidia0"
    ):
        after_reboot.before_start(one)


def test_a_grant_of_the_first_release_still_starts(machine):
    stored = (
        '{"v":1,"uid":"u","container":"c","shares":[{"uuid":"GPU-a","memoryMiB":1,"core":0}],"mounts":[]}'
    )
    grant = allocations.decode(stored)
    machine.start("cdi").before_start(grant)
    assert (grant.shares, grant.edits) == ((records.Share("GPU-a", 1),), container_edits.ContainerEdits())


def test_an_agent_that_loses_the_control_device_asks_to_be_started_again(machine):
    machine.start()
    assert machine.restarts == 0
    (machine.root / "dev/nvidiactl").unlink()
    machine.left_out()
    assert machine.restarts


INSTANCE = records.Card(
    "MIG-a", "A100 MIG 3g.40gb", 4096, True, minor=3, mig=records.Mig("GPU-a", 3, 7, (21, 22))
)
CAPS = ("nvidia-caps/nvidia-cap21", "nvidia-caps/nvidia-cap22")
RENUMBERED = msgspec.structs.replace(INSTANCE, mig=records.Mig("GPU-a", 3, 7, (30, 31)))


@pytest.mark.parametrize("mode", ["envvar", "gke"])
def test_an_instance_comes_with_its_cards_node_and_its_own_two_and_never_with_stale_ones(machine, mode):
    machine.cards = (INSTANCE,)
    machine.write("usr/local/nvidia/lib64/libcuda.so.1", "")
    assert machine.start(driver_dir=GKE_DIR * (mode == "gke")).mode == mode
    grant = machine.grant(INSTANCE)
    assert grant.edits.card_nodes == {f"/dev/{name}" for name in ("nvidia3", *CAPS)}
    for machine.cards in ((RENUMBERED,), (B,)):
        machine.left_out()
        with pytest.raises(allocations.Refusal, match="delete the pod"):
            machine.handover.before_start(grant)


def test_an_instance_is_served_by_the_nodes_spec_only_while_that_has_its_nodes(machine):
    spec = own_spec(INSTANCE)
    spec["devices"][1]["containerEdits"]["deviceNodes"] += device_nodes(*CAPS)
    machine.write("etc/cdi/nvidia.json", spec)
    machine.cards = (INSTANCE,)
    assert machine.start().mode == "cdi"
    assert machine.answer(INSTANCE).cdi_devices == ("nvidia.com/gpu=MIG-a",)
    machine.cards = (RENUMBERED,)
    assert "must be generated again" in machine.left_out()["MIG-a"]


def test_under_the_operator_an_instance_gets_nodes_that_the_management_spec_lacks(machine):
    machine.write("run/cdi/management.yaml", management_spec())
    machine.cards = (INSTANCE,)
    assert machine.start().mode == "operator"
    assert machine.answer(INSTANCE).cdi_devices == ("gpuslice.io/gpu=MIG-a",)
    _, device = json.loads(machine.ours.read_text())["devices"]
    assert device["containerEdits"]["deviceNodes"] == device_nodes("nvidia3", *CAPS)


def test_an_instance_whose_nodes_are_unknown_is_left_out_where_no_toolkit_finds_them(machine):
    machine.write("run/cdi/management.yaml", management_spec())
    machine.cards = (msgspec.structs.replace(INSTANCE, mig=records.Mig("GPU-a", 3, 7, None)),)
    machine.start()
    assert "mig-minors names no device nodes" in machine.left_out()["MIG-a"]
