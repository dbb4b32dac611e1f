"""The real pynvml against a stand-in library, in a process of its own since a library loads only once."""

import contextlib
import ctypes.util
import os
import pathlib
import shutil
import subprocess
import sys

import msgspec
import pytest

from agent.model import cards
from agent.vendors.nvidia import card_health
from gpuslice.api import records
from gpuslice.text import units
from tests.agent import helpers
from tests.agent.vendors.nvidia import standin_nvml

READER = [sys.executable, "-m", "tests.agent.vendors.nvidia.nvml_reader"]
ROOT = pathlib.Path(__file__).parents[4]
REPLY = tuple[tuple[records.Card, ...], tuple[records.LeftOut, ...], dict[str, int], int]
NOT_SUPPORTED, LOST = 3, 15


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler named cc")
    return standin_nvml.build(tmp_path_factory.mktemp("nvml")).parent


def card(uuid, model="A10", **traits):
    return f"{uuid} ,{','.join(f'{name}={value}' for name, value in traits.items())} {model}"


def environment(directory):
    search = os.pathsep.join(filter(None, [str(directory), os.environ.get("LD_LIBRARY_PATH")]))
    return {**os.environ, "LD_LIBRARY_PATH": search, "STANDIN_NVML": str(directory / "state")}


class Machine:
    def __init__(self, directory, stack):
        self.patience = 30
        self._directory, self._stack, self._process = directory, stack, None

    def read(self, *lines, at=0, status=0):
        (self._directory / "state").write_text("\n".join([str(status), *lines]))
        self._process = self._process or self._stack.enter_context(
            subprocess.Popen(
                [*READER, str(self.patience)],
                env=environment(self._directory),
                cwd=ROOT,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        )
        print(at, file=self._process.stdin, flush=True)
        *reading, self.threads = msgspec.json.decode(self._process.stdout.readline(), type=REPLY)
        return cards.Reading(*reading)

    def problems(self, *lines, **options):
        """Of the unhealthy cards. The others must be a and b, which always stay listed."""
        found = self.read(*lines, **options).cards
        assert sorted(card.uuid for card in found) == ["a", "b"]
        return {card.uuid: card.problem for card in found if not card.healthy}


@pytest.fixture
def machine(library):
    with contextlib.ExitStack() as stack:
        yield Machine(library, stack)


A, B = card("a"), card("b")


def test_a_card_offers_its_total_minus_reserved_memory_rounded_down(machine):
    a10 = card("GPU-a", "NVIDIA A10", total=24564 * units.MIB, reserved=500 * units.MIB + 1)
    assert machine.read(a10, card("GPU-b", "Tesla T4", total=15360 * units.MIB)).cards == (
        records.Card("GPU-a", "NVIDIA A10", 24063, True),
        records.Card("GPU-b", "Tesla T4", 15360, True),
    )


def test_links_and_numa_nodes_are_published(machine):
    found = machine.read(card("a", group=1), card("b", group=0), card("c", group=1), card("d")).cards
    assert [(card.nvlink, card.numa) for card in found] == [(0, 1), (None, 0), (0, 1), (None, None)]


def test_unified_memory_vgpu_and_mig(machine):
    reading = machine.read(
        card("mig", "A100", mig=1, memory=4),
        card("unified", "GB10", memory=NOT_SUPPORTED),
        card("guest", "A40-4Q", vgpu=1, v2=NOT_SUPPORTED, total=4096 * units.MIB),
        card("blind", "A40-4Q", vgpu=1, memory=NOT_SUPPORTED),
        card("whole", "A100", mig=0),
    )
    host_mib = int(pathlib.Path("/proc/meminfo").read_text().split()[1]) // 1024
    sizes = {card.uuid: card.memory_mib for card in reading.cards if card.healthy}
    assert sizes == {"unified": host_mib, "guest": 4096, "whole": 1024}
    blind, mig = reading.left_out
    assert (mig.uuid, mig.model, blind.uuid) == ("mig", "A100", "blind")
    assert "nvidia-smi -i mig -mig 0" in mig.reason
    assert reading.positions["whole"] == 4


def test_only_a_fatal_xid_takes_its_card_out_until_a_quiet_period_has_passed(machine):
    machine.read(A, B)
    for xid in (13, 31, 43, 45, 68, 109):
        assert not machine.problems(card("a", xid=xid), B)
    assert list(machine.problems(card("a", xid=79), B)) == ["a"]
    assert "Xid 79" in machine.problems(card("a", xid=79), B, at=200)["a"]
    assert list(machine.problems(A, B, at=499)) == ["a"]
    assert not machine.problems(A, B, at=500)


def test_the_drivers_recovery_action_decides_where_there_is_one(machine):
    assert "reboot the node" in machine.problems(card("a", recovery=2), B)["a"]
    assert not machine.problems(card("a", recovery=0), B, at=30)
    machine.read(card("a", recovery=1, xid=48), B, at=40)
    assert "Xid 48; reset it" in machine.problems(card("a", recovery=1), B, at=9000)["a"]
    assert not machine.problems(card("a", recovery=0), B, at=9030)


@pytest.mark.parametrize(
    ("action", "fix"),
    [(3, "links"), (4, "--gpu-reset"), (6, "PCIe bus"), (7, "whole system"), (8, "action 8")],
)
def test_each_recovery_action_is_named_and_one_for_the_imex_domain_spares_the_card(machine, action, fix):
    problems = machine.problems(card("a", recovery=action), card("b", recovery=5))
    assert list(problems) == ["a"]
    assert fix in problems["a"]


@pytest.mark.parametrize(
    ("trait", "bad", "fix"), [("remap", 1, "reset it"), ("remap", 2, "replaced"), ("retire", 1, "reset it")]
)
def test_without_a_recovery_action_a_card_stays_out_until_its_memory_is_repaired(machine, trait, bad, fix):
    sound, broken = card("a", **{trait: 0}), card("a", **{trait: bad})
    assert not machine.problems(sound, B)
    machine.read(card("a", xid=48, **{trait: bad}), B)
    problem = machine.problems(broken, B, at=9000)["a"]
    assert "Xid 48" in problem
    assert fix in problem
    assert list(machine.problems(sound, B, at=9299)) == ["a"]
    assert not machine.problems(sound, B, at=9300)


def test_a_card_whose_compute_mode_forbids_sharing_is_not_offered_until_that_is_undone(machine):
    reading = machine.read(card("prohibited", mode=2), card("exclusive", mode=3), A)
    assert (len(reading.cards), [card.uuid for card in reading.offered]) == (3, ["a"])
    for entry in reading.left_out:
        assert f"nvidia-smi -i {entry.uuid} -c 0" in entry.reason
    assert [entry.reason == card_health.exclusive(entry.uuid) for entry in reading.left_out] == [False, True]
    assert len(machine.read(card("prohibited"), card("exclusive"), A).offered) == 3


@pytest.mark.parametrize("query", ["handle", "memory"])
def test_a_lost_card_is_unhealthy_alone_and_returns_with_its_events(machine, query):
    machine.read(A, B)
    problems = machine.problems(card("a", **{query: LOST}), B)
    assert list(problems) == ["a"]
    assert "GPU is lost" in problems["a"]
    assert list(machine.problems(A, B, at=29)) == ["a"]
    assert not machine.problems(A, B, at=30)
    assert "Xid 79" in machine.problems(card("a", xid=79), B, at=40)["a"]


@pytest.mark.parametrize("place", [1, 2])
def test_a_card_that_hangs_costs_one_thread_and_no_other_card(machine, place):
    machine.patience = 0.5
    machine.read(A, B)
    times = iter(range(100, 10**9, 100))

    def problems():
        return machine.problems(card("a", hang=place), B, at=next(times))

    for _ in range(8):
        problems()
    # On a slow machine the healthy card can miss so short a deadline too, and then comes back.
    helpers.until(lambda: [(uuid, "hangs" in why) for uuid, why in problems().items()] == [("a", True)])
    assert machine.threads < 6
    helpers.until(lambda: not machine.problems(A, B, at=next(times)))


def test_health_follows_the_uuid_when_indexes_shift(machine):
    machine.read(A, B)
    assert "no longer lists it" in machine.problems(B)["a"]
    assert list(machine.problems(B, A, at=1)) == ["a"]
    assert machine.read(B, A).positions == {"b": 0, "a": 1}
    assert list(machine.problems(card("b", xid=79), A, at=100)) == ["b"]


def test_a_driver_that_fails_takes_every_card_out(machine):
    machine.read(A, B)
    assert list(machine.problems(A, B, status=9)) == ["a", "b"]


def test_a_card_that_never_answered_is_left_out_alone(machine):
    reading = machine.read(card("a", handle=LOST), B)
    assert [card.uuid for card in reading.cards] == ["b"]
    assert "card 0 does not answer: GPU is lost" in reading.left_out[0].reason


def failure(directory):
    result = subprocess.run(
        [*READER, "1"], env=environment(directory), cwd=ROOT, input="", capture_output=True, text=True
    )
    assert result.returncode == 1
    assert result.stderr.startswith("cannot use the NVIDIA driver")
    return result.stderr


@pytest.mark.parametrize(
    ("status", "fix"), [("9", "load the NVIDIA kernel module"), ("18", "reboot the node")]
)
def test_a_driver_fault_names_the_fix(library, status, fix):
    (library / "state").write_text(status)
    assert fix in failure(library)


def test_a_missing_library_points_to_simulated_cards(tmp_path):
    if ctypes.util.find_library("nvidia-ml"):
        pytest.skip("this machine has the real library")
    assert "--cards FILE" in failure(tmp_path)


PARENT = card("p", "A100", mig=1, memory=4, minor=2)
LARGE = card("MIG-a", "A100 MIG 3g.40gb", of=0, at=0, gi=2, slices=3, total=40192 * units.MIB)
SMALL = card("MIG-b", "A100", of=0, at=4, gi=9, total=9728 * units.MIB)


def test_each_mig_instance_is_a_card_of_its_profile(machine):
    shared = card("MIG-c", "A100 MIG 1c.2g.20gb", of=0, at=5, slices=2, compute=1)
    reading = machine.read(PARENT, LARGE, SMALL, shared)
    assert reading.cards == (
        records.Card("MIG-a", "A100 MIG 3g.40gb", 40192, True, minor=2, mig=records.Mig("p", 3, 7, None)),
        records.Card("MIG-b", "A100 MIG 1g.10gb", 9728, True, minor=2, mig=records.Mig("p", 1, 7, None)),
    )
    assert [left.uuid for left in reading.left_out] == ["MIG-c"]


def test_instances_have_the_health_of_their_card_and_go_when_it_is_partitioned_anew(machine):
    assert len(machine.read(PARENT, LARGE, SMALL).cards) == 2
    assert [found.uuid for found in machine.read(PARENT, SMALL).cards] == ["MIG-b"]
    (failed,) = machine.read(PARENT.replace("mig=1", "mig=1,xid=79"), SMALL).cards
    assert (failed.healthy, "Xid 79" in failed.problem) == (False, True)


def test_an_agent_that_may_not_see_the_instances_names_the_chart_value(machine):
    reading = machine.read(PARENT.replace("mig=1", "mig=1,instances=4"), LARGE)
    assert (reading.cards, "agent.mig" in reading.left_out[0].reason) == ((), True)
