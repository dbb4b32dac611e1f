"""The level preload, and the fractions that servers are told at each level."""

import pathlib
import time
import types

import pytest

from agent.model import allocations, cards, limiters
from agent.prepare import enforcement, preload
from gpuslice.api import names, records, usage_reports
from tests import builders
from tests.builders import GI, card

CARDS = (card("a", 80 * GI), card("b", 80 * GI), card("MIG-c", 40 * GI, mig=records.Mig("p", 3)))
SHARE = records.Share("a", 20 * GI, 30)


def limiter(level):
    return types.SimpleNamespace(
        level=level, covers=lambda _: True, starting=lambda _: False, equip=lambda _: limiters.Edits()
    )


class Node:
    def __init__(self, root, content=b"\x7fELF"):
        self.root, self.warnings, self.uses, self.later = root, [], (), 0
        self.start(content)

    def start(self, content):
        (library := self.root / "libvgpu.so").write_bytes(content or b"")
        self.preload = preload.Preload(
            self.root / "state",
            library if content else None,
            lambda: usage_reports.Usage(containers=self.uses),
            lambda *said: self.warnings.append(said[1:]) or True,
            lambda: time.time() + self.later,
        )
        self.preload.step(CARDS[:2], None)

    def grant(self, *shares, means=None, required="", **intent):
        levels = enforcement.Levels([self.preload] if means is None else means, lambda _: True, 0)
        levels.label(cards.Reading(CARDS))
        placement = records.Placement({"main": shares}, level=required)
        pod = builders.bound(builders.pod(builders.ask(1), **intent), "n", placement)
        grant = levels.equip(
            pod, allocations.Grant(uid=pod.metadata.uid, container="main", shares=shares), CARDS
        )
        self.preload.before_start(grant)
        return limiters.GpuContainer(pod, "main", "", True, grant)

    def step(self, *tenants):
        self.later = preload.LINGER_SECONDS + 1
        self.preload.step(CARDS[:2], tenants)


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def mounted(tenant, path):
    return pathlib.Path(dict(tenant.grant.mounts)[path])


def test_limits_go_by_the_drivers_order_of_cards_and_the_library_is_read_only(node):
    grant = node.grant(records.Share("b", 4096, 10), SHARE).grant
    variables = allocations.variables(grant)
    assert [variables[f"CUDA_DEVICE_MEMORY_LIMIT_{n}"] for n in (0, 1)] == ["20480m", "4096m"]
    assert variables["CUDA_DEVICE_SM_LIMIT"] == "30"
    mounts = allocations.all_edits(allocations.decode(allocations.encode(grant))).mounts
    assert {mount.container_path for mount in mounts if mount.read_only} == {
        preload.LIBRARY,
        "/etc/ld.so.preload",
    }


@pytest.mark.parametrize(
    ("levels", "of_total", "of_free"),
    [
        ([], "0.2421", "0.2058"),
        (["mps"], "0.2421", "0.8500"),
        (["preload"], "0.9687", "0.8500"),
        (["driver"], "0.9687", "0.8500"),
    ],
)
def test_the_fractions_are_of_the_card_as_the_process_sees_it(node, levels, of_total, of_free):
    grant = node.grant(SHARE, means=list(map(limiter, levels)), frameworks=("sglang",)).grant
    variables = allocations.variables(grant)
    assert (variables[names.FRACTION_VARIABLE], variables[names.FREE_FRACTION_VARIABLE]) == (
        of_total,
        of_free,
    )


@pytest.mark.parametrize(("required", "means"), [("hard", ("driver",)), ("preload", ("driver", "preload"))])
def test_beside_the_drivers_limit_it_is_loaded_only_where_it_is_required(node, required, means):
    assert node.grant(SHARE, means=[limiter("driver"), node.preload], required=required).grant.means == means


def test_mps_is_no_hard_limit(node):
    assert node.grant(SHARE, required="hard").grant.means == ("preload",)
    with pytest.raises(allocations.Refusal, match="requires level hard"):
        node.grant(SHARE, means=[limiter("mps")], required="hard")


def test_a_whole_card_and_a_mig_instance_get_no_library(node):
    assert node.grant(records.Share("a", 80 * GI, 100)).grant.mounts == ()
    assert node.grant(records.Share("MIG-c", GI), means=[limiter("driver"), node.preload]).grant.means == ()


def test_a_restarted_container_gets_an_empty_cache(node):
    tenant = node.grant(SHARE)
    (mounted(tenant, preload.HOME) / "cache").touch()
    node.preload.before_start(tenant.grant)
    assert list(mounted(tenant, preload.HOME).iterdir()) == []


@pytest.mark.parametrize("next_library", [b"\x7fELF, newer", None])
def test_files_stay_for_as_long_as_their_container_although_the_library_changes(node, next_library):
    staying, ending = node.grant(SHARE), node.grant(SHARE)
    node.start(next_library)
    node.preload.step(CARDS, [])
    assert mounted(ending, preload.HOME).exists()  # it may only not be listed yet
    node.step(staying)
    assert [mounted(one, preload.HOME).exists() for one in (staying, ending)] == [True, False]
    assert mounted(staying, preload.LIBRARY).read_bytes() == b"\x7fELF"
    node.step()
    assert not mounted(staying, preload.LIBRARY).exists()


def test_a_container_that_uses_its_card_without_a_cache_is_reported_once(node):
    loaded, unloaded, idle = (node.grant(SHARE) for _ in range(3))
    (mounted(loaded, preload.HOME) / "cache").touch()
    node.uses = [
        types.SimpleNamespace(uid=one.grant.uid, container="main", used_mib=9) for one in (loaded, unloaded)
    ]
    for _ in range(2):
        node.step(loaded, unloaded, idle)
    assert [reason for reason, _ in node.warnings] == ["LibraryNotLoaded"]


def test_a_file_that_is_no_library_is_refused_with_the_fix(tmp_path):
    with pytest.raises(preload.LibraryError, match="is not a shared library; set the chart value preload"):
        Node(tmp_path, b"<html>")


def test_files_stay_although_the_kubelet_has_lost_its_record_of_the_container(node):
    tenant = node.grant(SHARE)
    node.step(
        tenant._replace(grant=allocations.Grant(uid=tenant.grant.uid, container="main", shares=(SHARE,)))
    )
    assert mounted(tenant, preload.HOME).exists()


@pytest.mark.parametrize(("framework", "by_card"), [("vllm", True), ("tensorflow", False)])
def test_a_server_that_was_told_its_part_of_the_whole_card_gets_no_later_limit(node, framework, by_card):
    tenant = node.grant(SHARE, means=[], frameworks=(framework,))
    assert limiters.sizes_by_whole_card(tenant.grant, tenant.pod) == by_card
