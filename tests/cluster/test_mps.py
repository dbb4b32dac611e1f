"""NVIDIA's real control daemon in the MPS pod, through an upgrade of the agent and then of that pod.

The node is set up by the chart's values alone, as one whose driver is a directory. NVML is the stand-in,
and so is the MPS server, since the real one ends at once without a card.
"""

import json
import re
import shutil
import subprocess

import pytest

from bench.support import standin_agent
from gpuslice.api import names
from tests.agent.vendors.nvidia import real_mps, standin_nvml
from tests.cluster.workspace import RUN, container, pod, until

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("real_kubelet")]

CARD = "GPU-under-mps"
SERVER = "nvidia-cuda-mps-server"
STANDIN = f"""
#include "{standin_nvml.SOURCE}"
__attribute__((constructor)) void find(void) {{ setenv("STANDIN_NVML", "/usr/local/nvidia/state", 1); }}
"""


@pytest.fixture
def driver(cluster):
    write = cluster.processes.state.write
    root = write("mps-driver/state", f"0\n{CARD} ,total={80 * 2**30} Tesla T4").parent
    source = write("mps-driver/lib64/standin.c", STANDIN)
    standin_nvml.build(source.parent, source)
    write("mps-driver/lib64/libcuda.so.1", "")
    write(f"mps-driver/bin/{SERVER}", "#!/usr/local/bin/python3\nimport time\ntime.sleep(9999)").chmod(0o755)
    control = shutil.copy(real_mps.control(), root / "bin")
    for library in re.findall(r"=> (\S+)", subprocess.check_output(["ldd", control], text=True)):
        shutil.copy(library, source.parent)
    yield root
    cluster.release.apply()
    standin_agent.replace_mps_pod(cluster)
    cluster.wait_ready()


def test_upgrading_the_agent_leaves_mps_running_and_deleting_the_mps_pod_upgrades_it(space, driver):
    cluster = space.cluster

    def upgrade(mark):
        values = f"driverDir={driver}", "simulatedCardsDir=", f"podAnnotations.upgrade={mark}"
        cluster.release.apply(*(f"--set=agent.{setting}" for setting in values), "--set=mps.shmSize=16Mi")
        cluster.release.wait_ready()

    def covered():
        return [(card.uuid, card.level) for card in cluster.inventory().cards] == [(CARD, "mps")]

    def shell(name, script):
        return cluster.kubectl("exec", "-n", space.name, name, "--", "sh", "-c", script).stdout.strip()

    def ask(command):
        name = standin_agent.mps_pod(cluster)["metadata"]["name"]
        script = (
            "import os, sys; os.environ['CUDA_MPS_PIPE_DIRECTORY'] = sys.argv[1]; os.execl(*sys.argv[2:])"
        )
        control = "/usr/local/nvidia/bin/nvidia-cuda-mps-control"
        inside = ("python3", "-c", script, pipe, control, control)
        arguments = ("exec", "-i", "-n", names.NAMESPACE, name, "-c", "mps", "--", *inside)
        return cluster.kubectl(*arguments, input=f"{command}\n").stdout.strip()

    def processes():
        return standin_agent.pids(standin_agent.mps_pod(cluster)["status"]["containerStatuses"][0])

    upgrade("first")
    assert [card.uuid for card in cluster.inventory().cards] == [CARD], cluster.inventory()
    standin_agent.replace_mps_pod(cluster)
    space.set_policy("mps: true", "capped", "CardPolicy")
    until(covered, lambda: f"MPS: {cluster.inventory()}\n{cluster.release.log('agent')}")
    # It takes the server's name, to pass for one.
    script = f"env; printf {SERVER} > /proc/self/comm; echo started; sleep 9999 & wait"
    (client,) = space.run(pod("client", container(script=script, memory="1Gi", core=30)))
    pipe = space.environment("client")["CUDA_MPS_PIPE_DIRECTORY"]
    assert shell("client", "echo $(($(stat -f -c '%b * %S' /dev/shm) >> 20)); touch /dev/shm/kept") == "16"
    ask("start_server -uid 0")
    server = ask("get_server_list")
    assert server.isdecimal()
    agent, mps = cluster.release.pods("agent")[0], standin_agent.mps_pod(cluster)
    before = until(lambda: len(found := processes()) == 3 and found, "the pod, its daemon and its server")

    upgrade("second")
    until(covered, "the new agent to claim MPS")
    assert cluster.release.pods("agent")[0]["metadata"]["uid"] != agent["metadata"]["uid"]
    assert standin_agent.mps_pod(cluster)["metadata"]["uid"] == mps["metadata"]["uid"]
    assert set(before) <= set(processes())
    assert ask("get_server_list") == server
    shows_args = {"command": ["sh", "-c", f'echo "ARG=$0"; {RUN}'], "args": [f"$({names.FRACTION_VARIABLE})"]}
    space.run(pod("later", container(memory="20Gi", extra=shows_args)))
    assert space.environment("later")["ARG"] == "0.2421"
    assert space.environment("later")["CUDA_MPS_PIPE_DIRECTORY"] == pipe

    def usage():
        return json.loads(cluster.get("agent", "/usage"))

    its = standin_agent.pids(client["status"]["containerStatuses"][0])
    impostor = next(pid for pid in its if standin_agent.status(pid, "Name") == [SERVER[:15]])
    on_node = standin_agent.status(impostor, "NSpid")[-2]
    (driver / "state.processes").write_text(f"{CARD} C {server} 30 5\n{CARD} M {on_node} 500 5\n")
    until(lambda: 500 in [client["usedMiB"] for client in usage().get("containers", ())], "the client's use")
    assert not usage().get("strays")
    assert not space.events(reason="MpsRestarted")

    standin_agent.replace_mps_pod(cluster)
    assert standin_agent.mps_pod(cluster)["metadata"]["annotations"]["upgrade"] == "second"
    until(lambda: len(space.events(reason="MpsRestarted")) == 2, "both clients to be told")
    until(covered, "the new daemon")
    assert shell("client", f"test -S {pipe}/control && ls /dev/shm/kept") == "/dev/shm/kept"
    space.run(pod("last", container(memory="1Gi")))
    assert shell("last", "ls /dev/shm/kept") == "/dev/shm/kept"
