"""MPS daemons, against a stand-in for NVIDIA's program."""

import json
import os
import pathlib
import signal
import stat
import sys
import tempfile

import pytest

from agent import grants, means, mps, mps_daemon
from gpuslice import records
from tests.agent import helpers

CARD, OTHER = helpers.CARD.uuid, helpers.OTHER_CARD.uuid
SHARE = helpers.share(2048, core=30)


def tenant(name, running=True, held=(records.MPS,), uuid=CARD):
    pod = helpers.pod(name)
    shares = (helpers.share(2048, uuid=uuid),)
    grant = grants.Grant(uid=pod.metadata.uid, container="main", shares=shares, means=held)
    return means.Tenant(pod, "main", "id", running, grant)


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
        self.tenants = []
        self.warned = []
        self.now = 0.0
        self.install()
        self.new_agent()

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
        self.mps.step((helpers.CARD, helpers.OTHER_CARD), self.tenants)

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
        made.says, made.tenants = {CARD: False, OTHER: False}, []
        made.step(after=mps.LINGER_SECONDS)


def problems(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def test_only_a_wanted_card_gets_a_daemon_and_it_sees_only_that_card(node):
    node.step()
    assert not node.mps.covers(CARD)  # it has not answered yet
    node.cover()
    assert [(each["flags"], each["cards"]) for each in node.starts()] == [(["-f", "-multiuser-server"], CARD)]
    assert not node.mps.covers(OTHER)
    assert {path.name for path in node.directory.iterdir()} == {CARD, "shm"}
    assert {stat.S_IMODE(path.stat().st_mode) for path in (node.pipe, node.directory / "shm")} == {0o1777}


def test_a_container_gets_its_limits_and_only_its_own_cards_pipe(node):
    node.says[OTHER] = True
    node.cover()
    node.cover(OTHER)
    pipe = str(node.pipe)
    assert node.mps.equip([SHARE]) == means.Equipment(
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


def test_an_older_program_runs_for_one_user_at_a_time(node, monkeypatch, caplog):
    monkeypatch.setenv("MPS_STAND_IN", "single-user")
    node.cover()
    assert [each["flags"] for each in node.starts()] == [["-f"]]
    assert "one user ID at a time" in problems(caplog)[0]


@pytest.mark.parametrize(
    ("spoil", "text"),
    [
        (lambda node: node.program.unlink(), "NVIDIA_DRIVER_CAPABILITIES=compute"),
        (lambda node: node.program.chmod(0o644), "Permission denied; let the agent's user execute it"),
        (lambda node: node.directory.touch(), "mount the MPS directory"),
    ],
)
def test_a_daemon_that_cannot_start_is_reported_once_and_tried_again(node, caplog, spoil, text):
    spoil(node)
    for _ in range(4):
        node.step(after=mps.MAX_BACKOFF_SECONDS)
    assert [text in line for line in problems(caplog)] == [True]
    assert node.mps.equip([SHARE]) is None
    with pytest.raises(grants.Refusal, match="would run uncapped"):
        node.mps.before_start(tenant("a").grant)
    node.install()
    if node.directory.is_file():
        node.directory.unlink()
    node.step(after=mps.MAX_BACKOFF_SECONDS)
    node.cover()


@pytest.mark.parametrize(("fault", "text"), [("unsupported", "not supported"), ("denied", "Permission")])
def test_a_daemon_that_ends_at_once_is_tried_again_ever_later(node, monkeypatch, caplog, fault, text):
    monkeypatch.setenv("MPS_STAND_IN", fault)
    for wait, starts in ((0, 4), (2, 6), (4, 8)):  # each try is with the multi-user flag, then without
        node.step(after=wait)
        node.until(lambda starts=starts: len(node.starts()) == starts and not alive(node.pid()))
        node.step()
        node.step(after=1)
        assert not mps_daemon.Daemon(node.directory / CARD, CARD).alive
        assert len(node.starts()) == starts
    assert not node.mps.covers(CARD)
    assert [text in line for line in problems(caplog)] == [True]


def test_a_directory_too_long_for_a_socket_is_reported(node, caplog):
    node.directory /= "x" * 100
    node.new_agent()
    node.step()
    assert "choose a shorter MPS directory" in problems(caplog)[0]


def test_a_crashed_daemon_is_restarted_in_place_and_its_running_tenants_are_told_once(node):
    node.cover()
    node.tenants = [tenant("a"), tenant("waiting", running=False), tenant("plain", held=())]
    mounted = os.open(node.pipe, os.O_RDONLY)
    node.crash()
    with pytest.raises(grants.Refusal):
        node.mps.before_start(tenant("waiting").grant)
    node.step()
    assert not node.mps.covers(CARD)
    node.cover()
    node.mps.before_start(tenant("waiting").grant)
    assert node.warned == [("a", "MpsRestarted")]
    assert stat.S_ISSOCK(os.stat("control", dir_fd=mounted).st_mode)
    os.close(mounted)


def test_a_hung_daemon_is_restarted_but_not_for_one_missed_answer(node, monkeypatch):
    node.cover()
    node.tenants, hung = [tenant("a")], node.pid()
    os.kill(hung, signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(mps_daemon, "ANSWER_SECONDS", 0.05)
        node.step(after=mps.ASK_SECONDS - 1)
        assert node.mps.covers(CARD)  # it was not asked
        node.step(after=1)
        assert (node.mps.covers(CARD), alive(hung), node.warned) == (False, True, [])
        node.step(after=mps.SILENCE_SECONDS)
    node.cover()
    assert (alive(hung), node.warned) == (False, [("a", "MpsRestarted")])


@pytest.mark.parametrize("fault", ["", "stubborn"])
def test_an_unwanted_daemon_stays_until_its_last_tenant_has_gone(node, monkeypatch, fault):
    monkeypatch.setenv("MPS_STAND_IN", fault)
    monkeypatch.setattr(mps_daemon, "END_SECONDS", 0.5)
    node.cover()
    pid, node.says[CARD] = node.pid(), False
    for node.tenants in ([tenant("a")], None):
        node.step()
        assert node.mps.equip([SHARE]) is None
        node.mps.before_start(tenant("a").grant)
    node.tenants = [tenant("plain", held=())]
    node.step()
    helpers.until(lambda: not alive(pid))
    assert not (node.directory / CARD).exists()


def test_a_daemon_stays_for_a_container_that_was_just_equipped(node):
    node.cover()
    node.mps.equip([SHARE])
    node.says[CARD] = False
    node.step()
    assert alive(node.pid())


def test_a_new_agent_restarts_what_was_running_and_tells_only_the_tenants_from_before(node):
    node.cover()
    node.mps.stop()
    node.step()
    assert not alive(node.pid())
    node.new_agent()
    node.says, node.tenants = {CARD: None, OTHER: None}, None
    node.cover()
    new = tenant("new")
    node.mps.before_start(new.grant)
    node.tenants = [tenant("old"), new]
    node.step()
    node.step()
    assert node.warned == [("old", "MpsRestarted")]
    assert not node.starts(OTHER)


def test_a_new_agent_adopts_a_surviving_daemon_and_knows_that_it_is_unwanted(node):
    node.cover()
    node.says[CARD], node.tenants = False, [tenant("a")]
    node.step()
    node.mps.stop()
    node.new_agent()
    node.says[CARD] = None
    node.step()
    node.mps.before_start(tenant("a").grant)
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
    node.mps.before_start(tenant("a", uuid=OTHER).grant)
    assert (node.pipe.exists(), len(node.starts(OTHER))) == (False, 1)


def test_a_long_log_is_emptied(node):
    node.cover()
    log = node.directory / CARD / "log" / "server.log"
    log.write_bytes(os.urandom(2 * mps_daemon.MAX_LOG_BYTES))
    node.step(after=mps.ASK_SECONDS)
    assert (log.stat().st_size, len(node.starts())) == (0, 1)
