"""Hot attach against the real kernel, in cgroups and mount namespaces that each test makes."""

import contextlib
import errno
import os
import secrets
import signal
import stat
import struct
import subprocess
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import pytest

from agent.attach import bpf, bpf_allow, device_nodes
from agent.attach.containers import Container, Containers
from agent.cgroup import cgroup_tree
from agent.model.devices import Device, DeviceError
from deploy.local.sandbox import linux
from gpuslice.api import records

CARD = Device("nvidia0", 10, 229)  # FUSE: harmless, and denied to containers
TWIN = Device("nvidia1", 10, 229)
MAPPABLE = Device("nvidiactl", 1, 5)  # /dev/zero
POD = str(uuid.uuid4())
HERE = Path(__file__).parent
NODEV, REMOUNT = 4, 32

only_v1 = pytest.mark.parametrize("node", ["v1"], indirect=True)
only_v2 = pytest.mark.parametrize("node", ["v2"], indirect=True)


def unavailable(reason: str) -> NoReturn:
    if os.environ.get("CI") == "true":
        pytest.fail(f"With CI=true this test must run. It {reason}")
    pytest.skip(reason)


def assemble(*steps: tuple[int, int, int, int]) -> bytes:
    return b"".join(struct.pack("<BBhi", *step) for step in steps)


def policy(*minors: int) -> bytes:
    """Like a runtime's: allows mknod, and these devices of major 1."""
    allow = ((0xB7, 0, 0, 1), (0x95, 0, 0, 0))
    steps = [(0x61, 0x13, 0, 0), (0x74, 3, 0, 16), (0x61, 0x14, 4, 0), (0x61, 0x15, 8, 0)]
    steps += [(0x55, 3, 2, 1), *allow]
    for minor in minors:
        steps += [(0x55, 4, 3, 1), (0x55, 5, 2, minor), *allow]
    return assemble(*steps, (0xB7, 0, 0, 0), (0x95, 0, 0, 0))


@contextlib.contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def attach(group: Path, code: bytes, name: bytes = b"", flags: int = bpf.MULTI) -> None:
    with closing(os.open(group, os.O_RDONLY)) as target, closing(bpf.load(bpf.Program(name, code))) as loaded:
        bpf.attach(target, loaded, flags)


def programs(group: Path) -> list[int]:
    with closing(os.open(group, os.O_RDONLY)) as target:
        return bpf.attached(target)[1]


class Process:
    def __init__(self, child: subprocess.Popen[str]) -> None:
        self.child = child
        self.pid = child.pid
        self.dev = Path(f"/proc/{child.pid}/root/dev")

    def run(self, line: str) -> str:
        assert self.child.stdin
        assert self.child.stdout
        print(line, file=self.child.stdin, flush=True)
        return str(self.child.stdout.readline().strip())

    def do(self, line: str) -> None:
        assert self.run(line) == "ok"

    def opens(self, name: str) -> str:
        return self.run(f"os.close(os.open('/dev/{name}', os.O_RDWR))")

    def allowed(self, major: int = CARD.major, minor: int = CARD.minor) -> bool:
        """By the rules alone, through a node of its own."""
        self.do(f"node('/dev/probe', {major}, {minor})")
        answer = self.opens("probe")
        self.do("os.unlink('/dev/probe')")
        assert answer in ("ok", "EPERM")
        return answer == "ok"


class Node:
    def __init__(self, top: Path, unified: bool, scratch: Path, cleanup: contextlib.ExitStack) -> None:
        self.top, self.unified, self.scratch, self.cleanup = top, unified, scratch, cleanup
        self.id = secrets.token_hex(32)
        (scratch / "devices").symlink_to(top)
        (scratch / "root").mkdir()
        self.containers = Containers(top if unified else scratch)

    def group(self, path: str = "k8s.io/{id}", restricted: bool = True) -> Path:
        group = self.top / path.format(id=self.id, pod=POD, pod_=POD.replace("-", "_"), other="f" * 64)
        group.mkdir(parents=True)
        if restricted and self.unified:
            attach(group, policy(3))
        elif restricted:
            (group / "devices.deny").write_text("a")
            for rule in ("c *:* m", "c 1:3 rwm"):
                (group / "devices.allow").write_text(rule)
        return group

    def start(self, group: Path, shared_dev: Path | str = "") -> Process:
        child = subprocess.Popen(
            [sys.executable, "-S", "-P", HERE / "test_kernel_child.py"],
            env={"PYTHONPATH": str(HERE.parents[2])},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.cleanup.enter_context(child)
        self.cleanup.callback(child.kill)
        process = Process(child)
        process.do(f"enter(Path('{self.scratch}/root'), '{shared_dev}')")
        (group / "cgroup.procs").write_text(str(child.pid))
        return process

    def container(self) -> Container:
        found = self.containers.find(self.id, POD)
        assert found
        return found


def hierarchy(unified: bool) -> Path | None:
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, point, kind, options = line.split()[:4]
        if kind == "cgroup2" if unified else kind == "cgroup" and "devices" in options.split(","):
            return Path(point)
    return None


def remove(top: Path) -> None:
    for group in reversed(cgroup_tree.subtree(top)):
        group.rmdir()


@pytest.fixture(params=["v1", "v2"])
def node(request: pytest.FixtureRequest, tmp_path: Path) -> Iterator[Node]:
    unified = request.param == "v2"
    mount = hierarchy(unified)
    if not mount or os.geteuid() or not os.access(mount, os.W_OK):
        unavailable(f"needs root, and the device controller of cgroup {request.param} mounted for writing")
    with contextlib.ExitStack() as cleanup:
        top = mount / f"attach-test-{secrets.token_hex(4)}"
        top.mkdir()
        cleanup.callback(remove, top)
        yield Node(top, unified, tmp_path, cleanup)


def test_a_card_opens_only_while_it_is_wanted(node: Node) -> None:
    process = node.start(node.group())
    container = node.container()
    for _ in range(2):
        assert (process.opens(CARD.name), process.allowed()) == ("ENOENT", False)
        container.match([CARD], [])
        assert (process.dev / CARD.name).stat().st_mode == stat.S_IFCHR | 0o666
        assert (process.allowed(1, 3), process.allowed(1, 5)) == (True, False)
        process.do("held = os.open('/dev/nvidia0', os.O_RDWR)")
        container.match([], [CARD])
        assert (process.opens(CARD.name), process.allowed(), process.allowed(1, 3)) == ("ENOENT", False, True)
        assert [user.pid for user in container.users([CARD])] == [process.pid]
        process.do("os.close(held)")
        assert container.users([CARD]) == []


def test_only_what_is_unwanted_goes(node: Node) -> None:
    process = node.start(node.group())
    node.container().match([CARD, TWIN, MAPPABLE], [])
    node.container().match([TWIN], [CARD, TWIN])
    assert [process.opens(device.name) for device in (CARD, TWIN, MAPPABLE)] == ["ENOENT", "ok", "ok"]
    node.container().match([], [TWIN])
    assert (process.allowed(), process.opens(MAPPABLE.name)) == (False, "ok")


def test_a_node_left_halfway_is_finished(node: Node) -> None:
    process = node.start(node.group())
    process.do("node('/dev/nvidia0', 10, 229)")
    node.container().match([CARD], [])
    assert stat.S_IMODE((process.dev / CARD.name).stat().st_mode) == 0o666
    assert process.opens(CARD.name) == "ok"


def test_groups_below_the_container_follow(node: Node) -> None:
    node.group()
    process = node.start(node.group("k8s.io/{id}/inner"))
    node.container().match([CARD], [])
    assert process.opens(CARD.name) == "ok"
    node.container().match([], [CARD])
    assert not process.allowed()


def test_a_container_that_may_use_everything_is_denied_nothing(node: Node) -> None:
    process = node.start(node.group(restricted=False))
    node.container().match([CARD], [])
    assert process.opens(CARD.name) == "ok"
    node.container().match([], [CARD])
    assert (process.opens(CARD.name), process.allowed()) == ("ENOENT", True)


@only_v1
def test_a_parent_that_denies_the_card_is_reported(node: Node) -> None:
    node.group("k8s.io")
    process = node.start(node.group())
    with pytest.raises(DeviceError, match="groups above"):
        node.container().match([CARD], [])
    assert process.opens(CARD.name) == "ENOENT"


@only_v2
def test_reloads_are_granted_again_and_leave_no_pile(node: Node) -> None:
    group = node.group()
    attach(group, policy(3, 5), b"sd_devices")
    process = node.start(group)
    for extra in (7, 7, 8, 9):
        node.container().match([CARD], [])
        assert (process.allowed(), process.allowed(1, 5), len(programs(group))) == (True, False, 2)
        settled = programs(group)
        node.container().match([CARD], [MAPPABLE])
        assert programs(group) == settled
        attach(group, policy(3, 5, extra), b"sd_devices")
        assert not process.allowed()
    node.container().match([], [CARD])
    assert (process.allowed(), process.allowed(1, 5), len(programs(group))) == (False, False, 2)


@only_v2
def test_copies_of_a_program_without_a_name_leave_no_pile(node: Node) -> None:
    group = node.group()
    process = node.start(group)
    for _ in range(3):
        node.container().match([CARD], [])
        assert (process.allowed(), len(programs(group))) == (True, 1)
        attach(group, policy(3))


@only_v2
@pytest.mark.parametrize("flags", [0, bpf.OVERRIDE])
def test_a_groups_only_program_is_replaced(node: Node, flags: int) -> None:
    group = node.group(restricted=False)
    attach(group, policy(3), flags=flags)
    process = node.start(group)
    node.container().match([CARD], [])
    assert (process.allowed(), process.allowed(1, 5)) == (True, False)
    node.container().match([], [CARD])
    assert (process.allowed(), len(programs(group))) == (False, 1)


@only_v2
def test_a_program_that_cannot_be_copied_stops_a_grant_but_no_revoke(node: Node) -> None:
    group = node.group()
    process = node.start(group)
    node.container().match([CARD], [])
    attach(group, assemble((0x85, 0, 0, 15), (0xB7, 0, 0, 1), (0x95, 0, 0, 0)))  # asks for the caller's UID
    before = programs(group)
    with pytest.raises(DeviceError, match="cannot copy"):
        node.container().match([MAPPABLE], [])
    assert (programs(group), process.opens(MAPPABLE.name)) == (before, "ENOENT")
    node.container().match([], [CARD])
    assert not process.allowed()


@only_v2
def test_a_swap_that_fails_undoes_the_others(node: Node, monkeypatch: pytest.MonkeyPatch) -> None:
    group = node.group()
    attach(group, policy(3, 5))
    node.start(group)
    before, real, refusals = programs(group), bpf.attach, iter([False, True, False])

    def second_fails(*arguments: int) -> None:
        if next(refusals):
            raise OSError(errno.ENOENT, "No such file")
        real(*arguments)

    monkeypatch.setattr(bpf, "attach", second_fails)
    with pytest.raises(DeviceError, match="cannot replace"):
        node.container().match([CARD], [])
    assert programs(group) == before


def test_a_prefix_is_told_from_the_program() -> None:
    for numbers in (frozenset[tuple[int, int]](), frozenset({(195, 0), (195, 255)})):
        assert bpf_allow.split(bpf_allow.join(numbers, policy(3))) == (numbers, policy(3))
    assert bpf_allow.split(policy(3)) == (frozenset(), policy(3))


@only_v2
@pytest.mark.parametrize(
    "obstacle",
    [
        "node('/dev/target', 10, 229); os.symlink('target', path)",
        "os.mkdir(path)",
        "os.mkfifo(path)",
        "Path(path).touch()",
        "node(path, 1, 3)",
    ],
)
def test_something_else_of_that_name_is_left_alone(node: Node, obstacle: str) -> None:
    process = node.start(node.group())
    process.do(f"path = '/dev/nvidia0'; {obstacle}")
    before = {path: path.lstat().st_mode for path in process.dev.iterdir()}
    with pytest.raises(DeviceError, match="something else"):
        node.container().match([CARD], [])
    assert not process.allowed()
    node.container().match([], [CARD])
    assert {path: path.lstat().st_mode for path in process.dev.iterdir()} == before


@only_v2
def test_a_link_swapped_in_midway_is_not_followed(node: Node, monkeypatch: pytest.MonkeyPatch) -> None:
    process = node.start(node.group())
    process.do("node('/dev/target', 10, 229)")
    monkeypatch.setattr(
        f"{device_nodes.__name__}.os.mknod",
        lambda *_, **__: process.do("os.symlink('target', '/dev/nvidia0')"),
    )
    with pytest.raises(DeviceError, match="something else"):
        node.container().match([CARD], [])
    assert stat.S_IMODE((process.dev / "target").stat().st_mode) == 0o600


@only_v2
@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ("linux.detach('/dev'); os.rename('/dev', '/other'); os.symlink('other', '/dev')", "not a directory"),
        ("linux.detach('/dev')", "not a tmpfs of its own"),
        ("linux.mount('none', '/dev', 'ramfs')", "not a tmpfs of its own"),
        (f"linux.mount('none', '/dev', flags={REMOUNT | NODEV})", "nodev"),
    ],
)
def test_an_unfit_dev_is_refused(node: Node, change: str, problem: str) -> None:
    process = node.start(node.group())
    process.do(change)
    with pytest.raises(DeviceError, match=problem):
        node.container().match([CARD], [])
    node.container().match([], [CARD])
    assert list(process.dev.iterdir()) == []


@only_v2
def test_a_dev_that_the_node_has_mounted_is_never_changed(node: Node) -> None:
    shared = node.scratch / "dev"
    shared.mkdir()
    linux.mount("tmpfs", shared, "tmpfs")
    node.cleanup.callback(linux.detach, shared)
    process = node.start(node.group(), shared)
    process.do("node('/dev/nvidia1', 10, 229)")
    with pytest.raises(DeviceError, match="not a tmpfs of its own"):
        node.container().match([CARD], [TWIN])
    assert [path.name for path in shared.iterdir()] == [TWIN.name]


def test_a_node_that_the_runtime_mounted_is_used_as_it_is(node: Node) -> None:
    process = node.start(node.group())
    process.do("node('/source', 10, 229); Path('/dev/nvidia0').touch()")
    process.do("linux.mount('/source', '/dev/nvidia0', flags=linux.BIND)")
    node.container().match([CARD], [])
    assert process.opens(CARD.name) == "ok"
    node.container().match([], [CARD])
    assert process.opens(CARD.name) == "EPERM"
    assert stat.S_IMODE((process.dev / CARD.name).stat().st_mode) == 0o600


@only_v2
def test_a_name_cannot_lead_out_of_dev(node: Node) -> None:
    node.start(node.group())
    with pytest.raises(DeviceError, match="not a name"):
        node.container().match([CARD._replace(name="../card")], [])


def test_only_users_are_listed_and_ended(node: Node) -> None:
    group = node.group(restricted=False)
    idle, mapper, threaded, named = (node.start(group) for _ in range(4))
    opener = node.start(node.group("k8s.io/{id}/inner", restricted=False))
    stranger = node.start(node.group("k8s.io/{other}", restricted=False))
    idle.do("node('/card', 10, 229); os.open('/card', os.O_PATH)")
    mapper.do("node('/card', 1, 5); map_only('/card'); os.unlink('/card')")
    for member in (opener, stranger):
        member.do("node('/card', 10, 229); os.open('/card', os.O_RDWR); os.rename('/card', '/notes')")
    opener.do(r"libc.prctl(15, b'train\n\x1b\xff')")
    threaded.do("node('/card', 10, 229); ready = threading.Event()")
    threaded.do(  # a thread with descriptors of its own
        "work = lambda: (linux.unshare(0x400), os.open('/card', os.O_RDWR), ready.set(), libc.pause()); "
        "threading.Thread(target=work).start(); ready.wait()"
    )
    devices, also = [CARD, MAPPABLE], [named.pid, stranger.pid]
    users = node.container().users(devices, also)
    assert {user.pid for user in users} == {member.pid for member in (mapper, threaded, named, opener)}
    assert records.User(opener.pid, "train???") in users
    node.container().end(devices, also)
    assert {member.child.wait() for member in (mapper, threaded, named, opener)} == {-signal.SIGKILL}
    assert (idle.run("pass"), stranger.run("pass")) == ("ok", "ok")


@only_v2
def test_a_user_has_the_pid_that_its_container_sees(node: Node) -> None:
    group = node.group(restricted=False)
    parent = node.start(group)
    parent.do("node('/card', 10, 229); os.open('/card', os.O_RDWR); linux.unshare(linux.NEW_PIDS)")
    parent.do("r, w = os.pipe(); child = os.fork() or (os.close(w), os.read(r, 1), os._exit(0))")
    node.cleanup.callback(parent.do, "os.close(w); os.waitpid(child, 0)")
    assert {user.pid for user in node.container().users([CARD])} == cgroup_tree.pids(group)
    (node.top / "cgroup.procs").write_text(str(parent.pid))
    assert [user.pid for user in node.container().users([CARD])] == [1]


@pytest.mark.parametrize(
    "path",
    [
        "k8s.io/{id}",
        "kubepods/burstable/pod{pod}/{id}",
        "kubepods.slice/kubepods-pod{pod_}.slice/cri-containerd-{id}.scope",
    ],
)
def test_a_container_is_found_while_it_runs(node: Node, path: str) -> None:
    group = node.group(path)
    assert node.containers.find(node.id, POD) is None
    process = node.start(group)
    assert node.container().group.resolve() == group
    process.child.kill()
    process.child.wait()
    assert node.containers.find(node.id, POD) is None


@only_v2
@pytest.mark.parametrize(
    "path",
    [
        "k8s.io/{other}/{id}",
        "k8s.io/{other}/pod{pod}/{id}",
        "kubepods/pod{pod}/{other}/{id}",
        "kubepods/pod00000000-0000-0000-0000-000000000000/{id}",
        "kubepods/pod{pod}/crio-conmon-{id}.scope",
        "user.slice/pod{pod}/{id}",
    ],
)
def test_a_group_that_only_has_the_name_is_not_believed(node: Node, path: str) -> None:
    node.start(node.group(path))
    assert node.containers.find(node.id, POD) is None


def test_missing_cgroups_are_not_taken_for_an_ended_container(tmp_path: Path) -> None:
    with pytest.raises(DeviceError, match="not mounted"):
        Containers(tmp_path).find("f" * 64, POD)
