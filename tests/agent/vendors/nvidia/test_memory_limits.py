"""The driver's limits, through the real pynvml, on a stand-in library and a cgroup tree of directories."""

import ctypes
import errno
import itertools
import logging
import pathlib
import shutil
import subprocess
import threading
import uuid

import msgspec
import pynvml
import pytest

from agent.cgroup import cgroup_watcher
from agent.model import allocations, limiters
from agent.vendors.nvidia import limit_calls, limit_probe, memory_limits, nvml_limits
from gpuslice.api import records
from gpuslice.text import units
from tests.agent import helpers

A, B = helpers.CARD.uuid, helpers.OTHER_CARD.uuid
CARDS = (helpers.CARD, helpers.OTHER_CARD)
NOT_SUPPORTED, NO_PERMISSION = 3, 4
# The group of all pods, a pod's under it, and a container's under that.
LAYOUTS = {
    "cgroupfs": ("kubepods", "burstable/pod{uid}", "{id}"),
    "guaranteed": ("kubepods.slice", "kubepods-pod{escaped}.slice", "crio-{id}.scope"),
    "nested": (
        "kubelet.slice/kubelet-kubepods.slice",
        "kubelet-kubepods-besteffort.slice/kubelet-kubepods-besteffort-pod{escaped}.slice",
        "cri-containerd-{id}.scope",
    ),
}
_serial = itertools.count(1)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler named cc")
    directory = tmp_path_factory.mktemp("limits")
    for name in ("nvml", "nvml_limits"):
        source = pathlib.Path(__file__).with_name(f"{name}.c")
        flags = ["-shared", "-fPIC", "-Wall", "-Werror"]
        subprocess.run(["cc", *flags, "-o", directory / f"{name}.so", source], check=True)
    return directory


class Node:
    def __init__(self, directory, built, monkeypatch, source="nvml_limits", layout="cgroupfs"):
        self.root, self._state = directory / "cgroup", directory / "state"
        top, self._pod, self._container = LAYOUTS[layout]
        self.top = self.root / top
        self.top.mkdir(parents=True)
        (self.root / "cgroup.controllers").touch()
        # A copy, so that each test's driver starts afresh.
        self.driver = ctypes.CDLL(shutil.copy(built / f"{source}.so", directory))
        monkeypatch.setenv("STANDIN_NVML", str(self._state))
        monkeypatch.setattr(pynvml, "nvmlLib", self.driver)
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        self.traits()
        self.now, self.warnings, self.groups, self.limits = 1000.0, [], {}, None
        self.restart()

    def restart(self, patience=30):
        if self.limits:
            self.limits.stop()
        self.limits = memory_limits.DriverLimits(
            nvml_limits.Library(),
            self.root,
            lambda *warning: self.warnings.append(warning),
            patience=patience,
            clock=lambda: self.now,
        )

    def traits(self, text=""):
        """Of card A."""
        self._state.write_text(f"0\n{A} ,{text} A10\n{B} , A10")
        assert self.driver.nvmlInitWithFlags(0) == 0

    def step(self, *containers, after=1, known=True):
        self.now += after
        self.limits.step(CARDS, containers if known else None)

    def grant(self, *shares, uid=None, container="main", promised=True):
        """Makes the pod's group too, with a sandbox."""
        levels = (records.DRIVER,) if promised else ()
        grant = allocations.Grant(1, uid or str(uuid.uuid4()), container, shares, means=levels)
        if not uid:
            self.start(grant)
        return grant

    def start(self, grant):
        key = f"{next(_serial):064x}"
        pod = self._pod.format(uid=grant.uid, escaped=grant.uid.replace("-", "_"))
        group = self.groups[key] = self.top / pod / self._container.format(id=key)
        group.mkdir(parents=True)
        (group / "cgroup.events").write_text("populated 1\nfrozen 0\n")
        return limiters.GpuContainer(helpers.pod("train"), grant.container, key, True, grant)

    def run(self, *shares, **options):
        return self.start(self.grant(*shares, **options))

    def group(self, container):
        return self.groups[container.container_id]

    def end(self, container):
        (self.group(container) / "cgroup.events").write_text("populated 0\nfrozen 0\n")

    def mib(self, container, card=A):
        limit = nvml_limits.Library().read(card, self.group(container))
        assert limit.soft == 0
        return None if limit == limit_calls.NO_LIMIT else limit.hard / units.MIB

    def meddle(self, container, mib):
        nvml_limits.Library().write(A, self.group(container), limit_calls.Limit(0, mib * units.MIB))

    def allocates(self, container, mib):
        size = ctypes.c_ulonglong(mib * units.MIB)
        return self.driver.standin_allocate(A.encode(), bytes(self.group(container)), size) == 0

    @property
    def calls(self):
        return ctypes.c_uint.in_dll(self.driver, "standin_limit_calls").value


@pytest.fixture
def node(request, tmp_path, built, monkeypatch):
    made = Node(tmp_path, built, monkeypatch, **getattr(request, "param", {}))
    yield made
    made.limits.stop()
    helpers.until(lambda: not threads("new-cgroups"))


def threads(name):
    return sum(thread.name == name for thread in threading.enumerate())


def complaints(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_card_is_covered_only_after_a_probe_that_leaves_nothing_behind(node):
    assert not node.limits.covers(A)
    node.step()
    assert [node.limits.covers(card) for card in (A, B, "GPU-c")] == [True, True, False]
    assert not list(node.top.iterdir())
    (node.top / limit_probe.SCRATCH).mkdir()
    assert nvml_limits.Library().read(A, node.top / limit_probe.SCRATCH) == limit_calls.NO_LIMIT


@pytest.mark.parametrize(
    ("traits", "fix"),
    [
        (f"set={NOT_SUPPORTED}", "r615"),
        (f"set={NO_PERMISSION}", "SYS_ADMIN"),
        (f"get={NOT_SUPPORTED}", "reports no limit"),
        ("deaf=1", "reports no limit"),
        (f"memory={NOT_SUPPORTED}", "shares the node's memory"),
    ],
)
def test_a_card_that_fails_the_probe_is_logged_once_and_covered_when_cured(node, caplog, traits, fix):
    node.traits(traits)
    container = node.run(helpers.share(100), promised=False)
    for _ in range(3):
        node.step(container, after=memory_limits.PROBE_SECONDS)
    assert (node.limits.covers(A), node.limits.covers(B)) == (False, True)
    assert node.limits.equip([helpers.share(100), helpers.share(100, uuid=B)]) is None
    (line,) = complaints(caplog)
    assert A in line
    assert fix in line
    node.traits()
    node.step(container, after=memory_limits.PROBE_SECONDS)
    assert node.limits.covers(A)
    assert (node.mib(container), node.warnings) == (100, [])


@pytest.mark.parametrize("node", [{"source": "nvml"}], indirect=True)
def test_an_older_driver_is_not_covered(node, caplog):
    node.step()
    assert not node.limits.covers(A)
    assert "upgrade it to r615" in complaints(caplog)[0]


def old_bindings(node, monkeypatch):
    monkeypatch.delattr(pynvml, "nvmlDeviceSetMemoryLimits_v1")


def version_1(node, monkeypatch):
    (node.root / "cgroup.controllers").unlink()
    (node.root / "memory").mkdir()


def read_only(node, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(pathlib.Path, "mkdir", refuse)


def dmem_stops_short(node, monkeypatch):
    node.run(helpers.share(100))
    (node.top / limit_probe.SCRATCH).mkdir()
    (node.top / limit_probe.SCRATCH / "dmem.max").touch()


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (old_bindings, "nvidia-ml-py"),
        (version_1, "cgroup v1"),
        (read_only, "Read-only file system; mount the node's /sys/fs/cgroup, writable"),
        (dmem_stops_short, "RmMemacctMode=1"),
        (lambda node, _: shutil.rmtree(node.root), "is no cgroup v2 tree"),
        (lambda node, _: node.top.rmdir(), "holds no kubepods group"),
    ],
)
def test_an_unfit_node_names_the_fix(node, monkeypatch, caplog, spoil, words):
    spoil(node, monkeypatch)
    node.step()
    assert not node.limits.covers(A)
    assert words in complaints(caplog)[0]


@pytest.mark.parametrize(
    ("sizes", "limit"), [([100], 100), ([100, 100], 100), ([100, 300], 300), ([4096], 0), ([100, 4096], 0)]
)
def test_the_toolkits_variables_are_never_too_low(node, sizes, limit):
    node.step()
    shares = [helpers.share(mib, uuid=card) for mib, card in zip(sizes, (A, B), strict=False)]
    wanted = {"NVIDIA_GPU_MEMORY_REQUEST": "0", "NVIDIA_GPU_MEMORY_LIMIT": str(limit)} if limit else {}
    assert node.limits.equip(shares).variables == wanted


@pytest.mark.parametrize("node", [{"layout": name} for name in LAYOUTS], indirect=True, ids=LAYOUTS)
def test_each_container_is_limited_to_its_own_share_of_each_card(node):
    one, other = node.run(helpers.share(100), helpers.share(4096, uuid=B)), node.run(helpers.share(200))
    node.step(one, other)
    assert [node.mib(user, card) for user in (one, other) for card in (A, B)] == [
        100,
        4096,
        200,
        None,
    ]
    assert [node.allocates(one, mib) for mib in (60, 60, 40)] == [True, False, True]
    assert not node.warnings


def test_the_limit_is_set_at_each_start_before_any_status_names_the_container(node):
    grant = node.grant(helpers.share(100))
    (sandbox,) = node.groups.values()
    node.limits.before_start(grant)
    first = node.start(grant)
    helpers.until(lambda: node.mib(first) == 100)
    node.step(first)
    shutil.rmtree(node.group(first))
    node.limits.before_start(grant)
    second = node.start(grant)
    helpers.until(lambda: node.mib(second) == 100)
    for _ in range(3):  # the status still shows the first
        node.step(first, after=memory_limits.RECHECK_SECONDS)
    assert (node.mib(second), node.warnings) == (100, [])
    assert nvml_limits.Library().read(A, sandbox) == limit_calls.NO_LIMIT


def test_containers_that_start_in_quick_succession_get_their_own_limits(node):
    first = node.grant(helpers.share(100))
    started = []
    for grant in (first, node.grant(helpers.share(200), uid=first.uid, container="other")):
        node.limits.before_start(grant)
        started.append(node.start(grant))
    helpers.until(lambda: all(node.mib(container) for container in started))
    assert [node.mib(container) for container in started] == [100, 200]


@pytest.mark.parametrize("shares", [(), (helpers.share(300, uuid=B),)])
def test_a_wrong_guess_is_corrected(node, shares):
    grant = node.grant(helpers.share(100))
    node.limits.before_start(grant)
    other = node.start(node.grant(*shares, uid=grant.uid, container="other"))
    helpers.until(lambda: node.mib(other) == 100)
    meant = node.start(grant)
    for _ in range(2):
        node.step(meant, *([other] if shares else []))
    assert (node.mib(meant), node.mib(other), node.mib(other, B)) == (100, None, 300 if shares else None)


def test_the_watch_for_a_container_that_never_starts_ends(node):
    node.limits.before_start(node.grant(helpers.share(100)))
    assert threads("new-cgroups") == 1
    node.now += 3600
    helpers.until(lambda: not threads("new-cgroups"))


def test_a_new_container_id_is_limited_without_an_announcement(node):
    first = node.run(helpers.share(100))
    node.step(first)
    node.end(first)
    second = node.start(first.grant)
    node.step(second)
    assert (node.mib(first), node.mib(second)) == (None, 100)


def test_a_changed_limit_is_put_back_and_the_driver_is_left_alone_between_checks(node):
    container = node.run(helpers.share(100))
    node.meddle(container, 4000)  # as the hook would, for a pod that overrides the variable
    node.step(container)
    assert node.mib(container) == 100
    node.meddle(container, 4000)
    calls = node.calls
    node.step(container)
    assert node.calls == calls
    node.step(container, after=memory_limits.RECHECK_SECONDS)
    assert node.mib(container) == 100


@pytest.mark.parametrize("traits", [f"set={NO_PERMISSION}", f"set={NOT_SUPPORTED}", "deaf=1"])
def test_a_failure_warns_once_spares_the_other_card_and_is_retried(node, traits):
    node.step()
    node.traits(traits)
    container = node.run(helpers.share(100), helpers.share(200, uuid=B))
    for _ in range(3):
        node.step(container, after=memory_limits.PROBE_SECONDS)
    ((pod, reason, message),) = node.warnings
    assert (pod, reason, node.mib(container, B)) == (container.pod, "LimitNotSet", 200)
    assert A in message
    node.traits()
    node.step(container, after=memory_limits.RETRY_SECONDS)
    assert node.mib(container) == 100


def test_a_container_already_over_its_share_is_reported(node):
    container = node.run(helpers.share(100))
    node.meddle(container, 4000)
    assert node.allocates(container, 500)
    node.step(container)
    assert "more than its share" in node.warnings[0][2]


def test_a_missing_cgroup_is_reported_only_once_the_status_had_time_to_catch_up(node):
    container = node.run(helpers.share(100))._replace(container_id="f" * 64)
    node.step(container)
    assert not node.warnings
    for _ in range(2):
        node.step(container, after=memory_limits.GRACE_SECONDS)
    assert ["its cgroup is not under" in warning[2] for warning in node.warnings] == [True]


def test_the_limit_is_cleared_once_the_container_and_its_processes_are_known_to_be_gone(node):
    container = node.run(helpers.share(100))
    node.step(container)
    node.step(after=memory_limits.RECHECK_SECONDS)
    assert node.mib(container) == 100
    node.end(container)
    node.step(known=False)
    assert node.mib(container) == 100
    node.traits(f"set={NO_PERMISSION}")
    node.step()
    node.traits()
    node.step()
    assert node.mib(container) is None


def test_limits_outlive_the_agent_and_the_next_one_clears_them(node):
    early, late = node.run(helpers.share(100)), node.run(helpers.share(200))
    node.step(early, late)
    node.restart()
    node.end(early)
    node.step(known=False)
    assert (node.mib(early), node.mib(late)) == (100, 200)
    node.step(late)
    assert (node.mib(early), node.mib(late)) == (None, 200)
    node.end(late)
    node.step(late._replace(running=False))
    assert node.mib(late) is None


def test_a_card_that_hangs_costs_one_thread_and_no_other_card(node, monkeypatch):
    node.step()
    node.traits("hang=9")
    run = limit_calls.Calls._run

    def impatient_with_a(calls, card, work):
        """So that only the call that hangs runs out of time, however slow the machine is."""
        calls._patience = 0.1 if card == A else 30
        run(calls, card, work)

    monkeypatch.setattr(limit_calls.Calls, "_run", impatient_with_a)
    stuck, other = node.run(helpers.share(100)), node.run(helpers.share(200, uuid=B))
    try:
        for _ in range(4):
            node.step(stuck, other, after=memory_limits.RETRY_SECONDS)
        assert (node.limits.covers(A), node.mib(other, B), threads("nvml-limit")) == (False, 200, 1)
        assert ["hangs" in warning[2] for warning in node.warnings] == [True]
    finally:
        node.traits()
    helpers.until(lambda: not threads("nvml-limit"))
    monkeypatch.setattr(limit_calls.Calls, "_run", lambda calls, card, work: work())
    node.step(stuck, other, after=memory_limits.PROBE_SECONDS)
    assert (node.limits.covers(A), node.mib(stuck)) == (True, 100)


def test_the_kubelets_calls_do_not_wait_for_a_step_that_hangs(node):
    node.restart(patience=3600)
    node.step()
    node.traits("hang=9")
    container, calls = node.run(helpers.share(100)), node.calls
    step = threading.Thread(target=node.step, args=(container,))
    step.start()
    try:
        helpers.until(lambda: node.calls > calls)
        node.limits.before_start(container.grant)
        assert node.limits.covers(B)
        assert node.limits.equip([helpers.share(100, uuid=B)])
    finally:
        node.traits()
        step.join()


def test_a_guess_never_raises_the_limit_that_the_toolkit_has_set(node):
    node.step()
    container = node.run(helpers.share(100))
    node.meddle(container, 100)
    wider = allocations.Grant(uid=container.grant.uid, shares=(helpers.share(900),))
    node.limits._guess(
        cgroup_watcher.Found(grant=wider, container_id=container.container_id, group=node.group(container))
    )
    assert node.mib(container) == 100


def test_a_container_sized_by_the_whole_card_is_not_limited_later(node):
    grant = node.grant(helpers.share(100), promised=False)
    container = node.start(
        msgspec.structs.replace(grant, variables=(("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.1"),))
    )
    node.step(container)
    assert (node.limits.covers(A), node.mib(container)) == (True, None)
