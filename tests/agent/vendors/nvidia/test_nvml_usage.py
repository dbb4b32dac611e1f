"""The meter through the real pynvml, against the stand-in library in a process of its own."""

import contextlib
import os
import pathlib
import shutil
import subprocess
import sys

import msgspec
import pytest

from agent.model.cards import Process
from tests.agent import helpers
from tests.agent.vendors.nvidia import standin_nvml

REPLY = tuple[dict[str, list[Process]], int, list[int]]
NOT_SUPPORTED, NO_FUNCTION, LOST = 3, 13, 15
ONE_EACH = ("a C 1 100 10", "b C 2 200 20")
A, B = {"a": [Process(1, 100, 10)]}, {"b": [Process(2, 200, 20)]}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler named cc")
    return standin_nvml.build(tmp_path_factory.mktemp("nvml"))


class Machine:
    """Has cards a and b. Keywords are the traits of a."""

    def __init__(self, library, directory, stack):
        self.patience = 30
        self.log = directory / "log"
        self._library, self._state, self._stack, self._process = library, directory / "state", stack, None

    def meter(self, *processes, ask="a b", **traits):
        self._state.write_text(f"0\na ,{','.join(f'{k}={v}' for k, v in traits.items())} A10\nb , A10")
        listed = self._state.with_suffix(".processes")
        listed.unlink(missing_ok=True)
        if processes:
            listed.write_text("\n".join(processes))
        self._process = self._process or self._start()
        print(ask, file=self._process.stdin, flush=True)
        found, self.threads, self.unsampled = msgspec.json.decode(self._process.stdout.readline(), type=REPLY)
        return found

    def _start(self):
        search = os.pathsep.join(filter(None, [str(self._library.parent), os.environ.get("LD_LIBRARY_PATH")]))
        process = subprocess.Popen(
            [sys.executable, "-m", "tests.agent.vendors.nvidia.nvml_usage_reader", str(self.patience)],
            env={**os.environ, "LD_LIBRARY_PATH": search, "STANDIN_NVML": str(self._state)},
            cwd=pathlib.Path(__file__).parents[4],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stack.enter_context(self.log.open("w")),
            text=True,
        )
        return self._stack.enter_context(process)


@pytest.fixture
def machine(library, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Machine(library, tmp_path, stack)


def test_the_three_lists_are_merged_and_no_process_counts_twice(machine):
    lines = ("a C 1 100 30", "a G 1 100 0", "a G 2 5 0", "a M 3 70000 60", "a C 3 0 0", "b C 1 7 0")
    assert {uuid: sorted(found) for uuid, found in machine.meter(*lines).items()} == {
        "a": [Process(1, 100, 30), Process(2, 5, 0), Process(3, 70000, 60)],
        "b": [Process(1, 7, 0)],
    }


def test_an_unused_card_is_empty_and_an_unknown_one_is_missing(machine):
    assert machine.meter(ask="a gone") == {"a": []}
    assert machine.meter(*ONE_EACH, ask="a a") == A
    assert machine.meter() == {"a": [], "b": []}


@pytest.mark.parametrize("engine", ["encoder", "decoder"])
def test_video_work_counts_as_use(machine, engine):
    assert machine.meter("a C 1 100 1", **{engine: 70})["a"] == [Process(1, 100, 70)]


def test_a_sample_counts_once(machine):
    assert machine.meter(*ONE_EACH, sampled=5) == A | B
    assert machine.meter(*ONE_EACH, sampled=5)["a"] == [Process(1, 100, 0)]
    assert machine.meter(*ONE_EACH, sampled=6) == A | B


def test_samples_go_on_after_the_clock_is_set_back(machine):
    assert machine.meter(*ONE_EACH, sampled=2**62) == A | B
    helpers.until(lambda: machine.meter(*ONE_EACH) == A | B)


def test_memory_is_metered_without_usable_samples(machine):
    assert machine.meter(*ONE_EACH, samples=NOT_SUPPORTED)["a"] == [Process(1, 100, 0)]
    assert machine.unsampled == [1]
    assert machine.meter("a C 1 100 4294967295")["a"] == [Process(1, 100, 0)]
    assert machine.unsampled == [1]


def test_a_process_without_a_new_sample_is_idle_unless_it_is_a_client_of_mps(machine):
    for _ in range(2):
        machine.meter("a C 1 100 10", "a M 2 100 10", sampled=5)
    assert machine.unsampled == [2]


def test_an_old_driver_is_asked_in_the_older_way(machine):
    found = machine.meter("a C 1 10 0", "a G 2 20 0", "a M 3 30 0", list3=NO_FUNCTION)
    assert found["a"] == [Process(1, 10), Process(2, 20), Process(3, 30)]


def test_only_the_compute_list_is_needed(machine):
    assert machine.meter(*ONE_EACH, listG=NOT_SUPPORTED, listM=NO_FUNCTION) == A | B
    assert machine.meter(*ONE_EACH, listC=NOT_SUPPORTED) == B


def test_a_card_without_a_figure_for_one_process_is_missing(machine):
    assert machine.meter(*ONE_EACH, "a C 3 -1 0") == B


@pytest.mark.parametrize("query", ["handle", "listC", "listM"])
def test_a_card_that_fails_is_missing_alone_and_is_logged_once(machine, query):
    for _ in range(3):
        assert machine.meter(*ONE_EACH, **{query: LOST}) == B
    assert machine.meter(*ONE_EACH) == A | B
    assert machine.log.read_text().count("cannot measure the usage of card a: GPU is lost") == 1


@pytest.mark.parametrize("place", [1, 3])
def test_a_card_that_hangs_costs_no_more_threads_and_no_other_card(machine, place):
    machine.patience = 0.5
    for _ in range(8):
        assert "a" not in machine.meter(*ONE_EACH, hang=place)
    helpers.until(lambda: machine.meter(*ONE_EACH, hang=place) == B and machine.threads == 2)
    helpers.until(lambda: machine.meter(*ONE_EACH) == A | B)
