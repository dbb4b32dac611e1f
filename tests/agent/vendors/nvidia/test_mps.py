"""The agent and the MPS pod together, against a stand-in for NVIDIA's program."""

import fcntl
import json
import os
import pathlib
import signal
import stat
import subprocess
import sys
import tempfile
from logging import WARNING

import pytest

from agent.cgroup import cgroup_paths
from agent.model import allocations, limiters
from agent.prepare import enforcement
from agent.vendors.nvidia import mps, mps_daemon, mps_files, mps_service
from gpuslice.api import records
from tests.agent import helpers

CARD, OTHER = helpers.CARD.uuid, helpers.OTHER_CARD.uuid
SHARE = helpers.share(2048, core=30)


def container(name, running=True, held=(records.MPS,), uuid=CARD):
    pod = helpers.pod(name)
    shares = (helpers.share(2048, uuid=uuid),)
    grant = allocations.Grant(uid=pod.metadata.uid, container="main", shares=shares, means=held)
    return limiters.GpuContainer(pod, "main", "id", running, grant)


def alive(pid):
    try:
        return pathlib.Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


class Node:
    def __init__(self, root):
        self.directory = root / "mps"
        self.program = root / mps_daemon.PROGRAM
        self.pipe = self.directory / CARD / "pipe"
        self.says = {CARD: True, OTHER: False}
        self.containers = []
        self.warned = []
        self.now = 0.0
        self.driver = "535"
        self.install()
        self.new_pod()
        self.new_agent()

    def new_pod(self):
        self.directory.mkdir(exist_ok=True)
        self.lock = (self.directory / mps_files.LOCK).open("a")
        fcntl.flock(self.lock, fcntl.LOCK_EX)
        self.pod = mps_service.Service(self.directory, lambda: self.now, lambda: self.driver)

    def end_pod(self, gently=True):
        if self.pod:
            self.pod.stop() if gently else self.crash()
            self.lock.close()
        self.pod = None

    def install(self):
        source = pathlib.Path(__file__).with_name("mps_control.py").read_text()
        self.program.write_text(f"#!{sys.executable} -IS\n{source}")
        self.program.chmod(0o755)

    def new_agent(self):
        self.mps = mps.Mps(
            self.directory,
            lambda card: self.says[card.uuid],
            lambda pod, reason, _: self.warned.append((pod.metadata.name, reason)),
            lambda: self.now,
        )

    def step(self, after=0.0):
        self.now += after
        self.mps.step((helpers.CARD, helpers.OTHER_CARD), self.containers)
        self.pod_goes_on = self.pod and self.pod.step()
        self.mps.step((helpers.CARD, helpers.OTHER_CARD), self.containers)

    def until(self, condition):
        helpers.until(lambda: self.step() or condition())

    def cover(self, uuid=CARD):
        self.until(lambda: self.mps.covers(uuid))

    def starts(self, uuid=CARD):
        log = self.directory / uuid / "log" / "control.log"
        return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []

    def pid(self, uuid=CARD):
        return self.starts(uuid)[-1]["pid"]

    def crash(self):
        os.kill(self.pid(), signal.SIGKILL)
        helpers.until(lambda: not alive(self.pid()))


@pytest.fixture
def node(monkeypatch):
    # pytest's own directories are too long for a socket's path.
    with tempfile.TemporaryDirectory() as root:
        monkeypatch.setenv("PATH", root)
        made = Node(pathlib.Path(root))
        yield made
        made.end_pod()


def problems(caplog, module=mps_service):
    return [text for name, level, text in caplog.record_tuples if (name, level) == (module.__name__, WARNING)]


def test_only_a_wanted_card_gets_a_daemon_and_it_sees_only_that_card(node):
    node.step()
    assert not node.mps.covers(CARD)  # it has not answered yet
    node.cover()
    assert [(start["flags"], start["cards"]) for start in node.starts()] == [(["-f", "-M"], CARD)]
    assert not node.mps.covers(OTHER)
    assert {path.name for path in node.directory.iterdir()} == {CARD, mps_files.LOCK}
    assert stat.S_IMODE(node.pipe.stat().st_mode) == 0o1777


def test_a_container_gets_its_limits_and_only_its_own_cards_pipe(node):
    node.says[OTHER] = True
    node.cover()
    node.cover(OTHER)
    pipe = str(node.pipe)
    assert node.mps.equip([SHARE]) == limiters.Edits(
        {
            "CUDA_MPS_PIPE_DIRECTORY": pipe,
            "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "30",
            "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": "0=2048M",
        },
        {pipe: pipe, "/dev/shm": str(node.directory / "shm")},
    )
    other = helpers.share(1024, uuid=OTHER)
    assert pipe not in node.mps.equip([other]).mounts.values()
    assert "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" not in node.mps.equip([other]).variables
    assert node.mps.equip([SHARE, other]) is None
    assert node.mps.equip([]) is None


@pytest.mark.parametrize(("age", "flags"), [("555", ["-f", "-multiuser-server"]), ("single-user", ["-f"])])
def test_an_older_program_runs_with_the_flag_that_it_knows(node, monkeypatch, caplog, age, flags):
    monkeypatch.setenv("MPS_STAND_IN", age)
    node.cover()
    assert [start["flags"] for start in node.starts()] == [flags]
    assert ["one user ID at a time" in line for line in problems(caplog)] == [True] * (flags == ["-f"])


@pytest.mark.parametrize(
    ("spoil", "text"),
    [
        (lambda node: node.program.unlink(), "is not on PATH"),
        (lambda node: node.program.chmod(0o644), "Permission denied; let the MPS pod's user execute it"),
        (lambda node: (node.pipe.parent.mkdir(), node.pipe.touch()), "mount the MPS directory"),
    ],
)
def test_a_daemon_that_cannot_start_is_reported_once_and_tried_again(node, caplog, spoil, text):
    spoil(node)
    for _ in range(4):
        node.step(after=mps_service.MAX_BACKOFF_SECONDS)
    for module in (mps_service, mps):
        assert [text in line for line in problems(caplog, module)] == [True]
    assert node.mps.equip([SHARE]) is None
    with pytest.raises(allocations.Refusal, match=f"would run uncapped.*{text}"):
        node.mps.before_start(container("a").grant)
    node.install()
    if node.pipe.is_file():
        node.pipe.unlink()
    node.step(after=mps_service.MAX_BACKOFF_SECONDS)
    node.cover()


@pytest.mark.parametrize(("fault", "text"), [("unsupported", "not supported"), ("denied", "Permission")])
def test_a_daemon_that_ends_at_once_is_tried_again_ever_later(node, monkeypatch, caplog, fault, text):
    monkeypatch.setenv("MPS_STAND_IN", fault)
    for wait, starts in ((0, 4), (2, 6), (4, 8)):  # each try is with its multi-user flag, then without
        node.step(after=wait)
        node.until(lambda starts=starts: len(node.starts()) == starts and not alive(node.pid()))
        node.step()
        node.step(after=1)
        assert not mps_daemon.Daemon(node.directory / CARD, CARD).alive
        assert len(node.starts()) == starts
    assert not node.mps.covers(CARD)
    assert [text in line for line in problems(caplog)] == [True]


def test_a_directory_too_long_for_a_socket_is_reported(node, caplog):
    node.end_pod()
    node.directory /= "x" * 100
    node.new_pod()
    node.new_agent()
    node.step()
    assert "choose a shorter MPS directory" in problems(caplog)[0]


def test_a_crashed_daemon_is_restarted_in_place_and_its_running_containers_are_told_once(node):
    node.cover()
    node.containers = [container("a"), container("waiting", running=False), container("plain", held=())]
    mounted = os.open(node.pipe, os.O_RDONLY)
    node.crash()
    with pytest.raises(allocations.Refusal):
        node.mps.before_start(container("waiting").grant)
    node.step()
    assert not node.mps.covers(CARD)
    node.cover()
    node.mps.before_start(container("waiting").grant)
    assert node.warned == [("a", "MpsRestarted")]
    assert stat.S_ISSOCK(os.stat("control", dir_fd=mounted).st_mode)
    os.close(mounted)


def test_a_hung_daemon_is_restarted_but_not_for_one_missed_answer(node, monkeypatch):
    node.cover()
    node.containers, hung = [container("a")], node.pid()
    os.kill(hung, signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(mps_daemon, "ANSWER_SECONDS", 0.05)
        node.step(after=mps_service.ASK_SECONDS - 1)
        assert node.mps.covers(CARD)  # it was not asked
        node.step(after=1)
        assert (node.mps.covers(CARD), alive(hung), node.warned) == (False, True, [])
        node.step(after=mps_service.SILENCE_SECONDS)
    node.cover()
    assert (alive(hung), node.warned) == (False, [("a", "MpsRestarted")])


@pytest.mark.parametrize("fault", ["", "stubborn"])
def test_an_unwanted_daemon_stays_until_its_last_container_has_gone(node, monkeypatch, fault):
    monkeypatch.setenv("MPS_STAND_IN", fault)
    monkeypatch.setattr(mps_daemon, "END_SECONDS", 0.5)
    node.cover()
    pid, node.says[CARD] = node.pid(), False
    for node.containers in ([container("a")], None):
        node.step()
        assert node.mps.equip([SHARE]) is None
        node.mps.before_start(container("a").grant)
    node.containers = [container("plain", held=())]
    node.step()
    helpers.until(lambda: not alive(pid))
    assert not (node.directory / CARD).exists()


def test_a_daemon_stays_for_a_container_that_was_just_equipped(node):
    node.cover()
    node.mps.equip([SHARE])
    node.says[CARD] = False
    node.step()
    assert alive(node.pid())


def test_a_new_agent_leaves_the_daemon_and_its_containers_alone(node):
    node.cover()
    node.containers = [container("a")]
    node.mps.stop()
    node.step(after=3600)
    node.new_agent()
    assert node.mps.covers(CARD)
    node.mps.before_start(container("new").grant)
    node.step()
    assert (alive(node.pid()), len(node.starts()), node.warned) == (True, 1, [])


@pytest.mark.parametrize("gently", [True, False])
def test_a_new_mps_pod_restarts_the_daemon_in_place_and_the_containers_are_told_once(node, gently):
    node.cover()
    node.containers, mounted = [container("a")], node.pipe.stat().st_ino
    node.end_pod(gently)
    node.step()
    assert (alive(node.pid()), node.mps.covers(CARD)) == (False, False)
    node.new_pod()
    node.cover()
    assert (node.warned, node.pipe.stat().st_ino) == ([("a", "MpsRestarted")], mounted)


def test_a_daemon_that_outlives_the_process_that_started_it_keeps_its_clients(node):
    node.cover()
    node.containers, killed = [container("a")], node.pod
    node.lock.close()
    node.new_pod()
    node.cover()
    assert (alive(node.pid()), len(node.starts()), node.warned) == (True, 1, [])
    killed.stop()


def test_without_the_mps_pod_no_level_is_claimed_and_everyone_is_told_why(node, caplog):
    node.end_pod()
    node.step()
    assert (node.mps.starting(CARD), problems(caplog, mps)) == (True, [])
    node.step(after=mps.POD_SECONDS)
    assert (node.mps.starting(CARD), node.mps.covers(CARD), node.starts()) == (False, False, [])
    told, waiting = [], container("a")
    card_levels = enforcement.Levels([node.mps], warn=lambda *event: told.append(event[1:]))
    assert card_levels.equip(waiting.pod, waiting.grant, [helpers.CARD]).means == ()
    with pytest.raises(allocations.Refusal) as refusal:
        card_levels.before_start(waiting.grant)
    ((reason, event),), (line,) = told, problems(caplog, mps)
    assert reason == enforcement.NOT_HELD
    for text in (event, line, str(refusal.value)):
        assert "no gpuslice-mps pod runs on this node; install the chart with mps.enabled=true" in text
    assert not node.mps.obstacle([helpers.share(1, uuid=OTHER)])


def test_the_daemon_of_an_agent_that_runs_its_own_is_left_alone_until_that_agent_is_replaced(node):
    own = mps_daemon.Daemon(node.directory / CARD, CARD)
    own.start(multiuser=False)
    (own.home / "wanted").touch()
    helpers.until(own.answers)
    node.pod.step()
    assert own.answers()
    own.kill()
    node.pod.step()
    assert not mps_daemon.Daemon(own.home, CARD).alive  # restarting it is that agent's job
    node.new_agent()
    node.says[CARD], node.containers = None, [container("old")]
    node.cover()
    node.mps.before_start(container("old").grant)
    assert node.warned == [("old", "MpsRestarted")]


def test_a_pod_that_is_cut_off_from_the_driver_takes_no_clients_and_ends_after_its_last(node):
    node.cover()
    client = node.directory / CARD / "log" / "client"
    client.touch()
    node.containers, node.driver = [container("a")], "550"
    node.step()
    assert (node.pod_goes_on, alive(node.pid()), node.warned) == (True, True, [])
    assert "has changed since the MPS pod started" in node.mps.obstacle([SHARE])
    client.unlink()
    node.step(after=mps_service.SILENCE_SECONDS)
    assert not node.pod_goes_on


def test_the_drivers_state_is_its_version_and_the_access_to_it(tmp_path):
    states = {mps_service.driver_state(tmp_path)}
    for name, text in (("dev/nvidiactl", ""), *(("sys/module/nvidia/version", version) for version in "12")):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        states.add(mps_service.driver_state(tmp_path))
    assert len(states) == 4


def test_only_a_server_in_the_daemons_container_is_taken_for_one(node, monkeypatch):
    node.cover()
    server = node.program.with_name("nvidia-cuda-mps-server")
    server.write_text(f"#!{sys.executable} -IS\nimport sys\nprint(flush=True)\nsys.stdin.read()")
    server.chmod(0o755)
    with subprocess.Popen([server], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert (node.mps.owns(process.pid), node.mps.owns(os.getpid())) == (True, False)
        monkeypatch.setattr(cgroup_paths, "of_process", lambda pid: cgroup_paths.Place("", (str(pid),)))
        assert not node.mps.owns(process.pid)


def test_a_card_that_is_let_go_while_no_mps_pod_runs_leaves_nothing(node):
    node.cover()
    node.end_pod()
    node.says[CARD] = False
    node.step()
    assert not (node.directory / CARD).exists()


def test_a_daemon_lost_while_no_agent_ran_is_told_only_to_the_containers_from_before(node):
    node.cover()
    node.mps.stop()
    node.crash()
    node.until(lambda: len(node.starts()) == 2 and mps_files.status(node.pipe.parent).answering)
    node.new_agent()
    node.says, node.containers = {CARD: None, OTHER: None}, None
    node.cover()
    new = container("new")
    node.mps.before_start(new.grant)
    node.containers = [container("old"), new]
    node.step()
    node.step()
    assert node.warned == [("old", "MpsRestarted")]
    assert not node.starts(OTHER)


def test_a_new_agent_knows_that_a_daemon_is_unwanted(node):
    node.cover()
    node.says[CARD], node.containers = False, [container("a")]
    node.step()
    node.mps.stop()
    node.new_agent()
    node.says[CARD] = None
    node.step()
    node.mps.before_start(container("a").grant)
    assert (node.mps.covers(CARD), len(node.starts()), node.warned) == (False, 1, [])


def test_links_planted_in_the_pipe_directory_are_not_followed(node, tmp_path):
    precious = tmp_path / "precious"
    precious.write_text("kept")
    node.cover()
    node.crash()
    (node.pipe / "nvidia-cuda-mps-control.pid").unlink()
    (node.pipe / "nvidia-cuda-mps-control.pid").symlink_to(precious)
    (node.pipe / "nest").mkdir()
    (node.pipe / "nest" / "away").symlink_to(tmp_path)
    node.step()
    node.cover()
    assert precious.read_text() == "kept"
    assert not (node.pipe / "nest").exists()


def test_a_planted_link_does_not_end_another_cards_daemon(node):
    node.says[OTHER] = True
    node.cover()
    node.cover(OTHER)
    (node.pipe / "control").unlink()
    (node.pipe / "control").symlink_to(node.directory / OTHER / "pipe" / "control")
    node.says[CARD] = False
    node.step()
    node.mps.before_start(container("a", uuid=OTHER).grant)
    assert (node.pipe.exists(), len(node.starts(OTHER))) == (False, 1)


def test_a_daemon_that_misses_the_agents_question_is_not_claimed_until_it_answers(node, monkeypatch):
    node.cover()
    os.kill(node.pid(), signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(mps_daemon, "ANSWER_SECONDS", 0.05)
        with pytest.raises(allocations.Refusal, match="does not answer"):
            node.mps.before_start(container("a").grant)
        node.step()
        assert not node.mps.covers(CARD)
    os.kill(node.pid(), signal.SIGCONT)
    node.cover()


@pytest.mark.parametrize(
    ("parents", "expected"),
    [("system_u:object_r:var_run_t:s0", "system_u:object_r:container_file_t:s0"), ("unlabeled", "before")],
)
def test_under_selinux_the_pipe_is_labelled_for_containers(node, parents, expected):
    node.pipe.mkdir(parents=True)
    try:
        for path, label in ((node.pipe.parent, parents), (node.pipe, "before")):
            os.setxattr(path, "security.selinux", label.encode())
    except OSError:
        pytest.skip("needs root, and a kernel that stores any label")
    node.cover()
    assert os.getxattr(node.pipe, "security.selinux").decode() == expected


def test_a_long_log_is_emptied(node):
    node.cover()
    log = node.directory / CARD / "log" / "server.log"
    log.write_bytes(os.urandom(2 * mps_daemon.MAX_LOG_BYTES))
    node.step(after=mps_service.ASK_SECONDS)
    assert (log.stat().st_size, len(node.starts())) == (0, 1)
