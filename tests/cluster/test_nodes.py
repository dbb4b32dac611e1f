"""gpuslice on each kind of GPU node that NODE names. Each class is one kind, and has one cluster."""

import contextlib
import platform
import re
from typing import NamedTuple

import pytest

from deploy.local import cluster as local_cluster
from deploy.local import demo
from deploy.local.gpu_node import card_files, cdi_specs, devices, kinds
from gpuslice.api import names
from tests import lanes
from tests.cluster.workspace import container, pod, record, until

pytestmark = pytest.mark.long

CUDA = {"image": "local/cuda:1"}
TOLERANT = {"tolerations": [kinds.TAINT]}
ATTACHABLE = {names.ATTACHABLE: "true"}
MULTIARCH = f"/usr/lib/{platform.machine()}-linux-gnu"
OUR_SPEC = "/var/run/cdi/gpuslice.io-gpu.json"


class Has(NamedTuple):
    """What a container has. Cards go by their minors."""

    nodes: frozenset = frozenset()  # the /dev/nvidiaN that are there
    cards: frozenset = frozenset()  # those that open through a node that the container makes itself
    control: bool = False
    library: str = ""  # the directory of libcuda


def has(cluster, namespace, name, which="main"):
    minors = [card.minor for card in cluster.inventory().cards]
    made = "".join(
        f"[ -e /dev/own{n} ] || mknod /dev/own{n} c {devices.MAJOR} {devices.CONSOLES[f'nvidia{n}']} || exit;"
        for n in minors
    )
    script = f"""{made}
        for d in /dev/own* /dev/nvidia*; do [ -e $d ] && echo is $d && (: <$d) && echo opens $d; done
        for f in $(find /usr -name libcuda.so.1); do cat $f && echo library $(dirname $f); done; true"""
    said = cluster.kubectl("exec", "-n", namespace, name, "-c", which, "--", "sh", "-c", script).stdout

    def numbers(before):
        return frozenset(map(int, re.findall(rf"^{before}(\d+)$", said, re.MULTILINE)))

    assert numbers("opens /dev/nvidia") == numbers("is /dev/nvidia"), said
    assert not re.search("^is /dev/nvidia-caps", said, re.MULTILINE), "it has the rights to manage MIG"
    library = "".join(re.findall(r"^library (.*)", said, re.MULTILINE))
    assert not library or f"libcuda.so.{cdi_specs.DRIVER_VERSION}" in said
    return Has(numbers("is /dev/nvidia"), numbers("opens /dev/own"), "opens /dev/nvidiactl" in said, library)


def minors_of(cluster, live, which="main"):
    cards = {card.uuid: card.minor for card in cluster.inventory().cards}
    return frozenset(cards[share["uuid"]] for share in record(live, names.PLACEMENT)["containers"][which])


def install(cluster, *settings):
    """Upgrades the release to these settings, unless it has them."""
    if settings != getattr(cluster, "settings", ()):
        cluster.release.apply(*(f"--set={setting}" for setting in settings))
        cluster.settings = settings
    cluster.wait_ready()


def force(cluster, mode):
    install(cluster, f"agent.handover={mode}")
    until(lambda: cluster.inventory().handover == mode, f"the inventory to name {mode}")


def probe(space):
    options = ("--probe", f"--probe-namespace={space.name}", "--timeout=5m")
    result = space.cluster.kubectl("gpuslice", "doctor", *options, check=False)
    assert " probe " in result.stdout, result.stdout + result.stderr
    assert not space.pods()
    return result.returncode, " ".join(result.stdout[result.stdout.index(" probe ") :].split())


@contextlib.contextmanager
def unguarded(cluster, variable, **spec):
    """A pod that gpuslice leaves alone, and that asks by the variable only. Yields its name and state."""
    pods, name = "/api/v1/namespaces/kube-system/pods", f"unguarded-{variable.lower()}"
    asking = container(extra={"env": [{"name": names.VISIBLE_DEVICES, "value": variable}]})
    cluster.api.create(pods, pod(name, asking, restartPolicy="Never", **TOLERANT, **spec))

    def state():
        statuses = cluster.api.get(f"{pods}/{name}")["status"].get("containerStatuses", ())
        return next((status["state"] for status in statuses if "waiting" not in status["state"]), None)

    try:
        yield name, until(state, f"{name} to start or fail")
    finally:
        cluster.api.delete(f"{pods}/{name}", {"gracePeriodSeconds": "0"})


class EveryNode:
    node: str
    mode: str
    library: str
    unserved: str  # a mode that this node cannot serve
    obeys_variable = True  # from any container under the default runtime

    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls):
        with lanes.running(
            local_cluster.Options(node_kind=cls.node, kubelet="real", cards=card_files.DEFAULT)
        ) as started:
            yield started

    def given(self, minors=frozenset()):
        return Has(minors, minors, True, self.library)

    def check_two_containers(self, space):
        """Each has its own cards, whatever its image asks for."""
        one, two = container("one", cards=1, extra=CUDA), container("two", cards=2, extra=CUDA)
        (live,) = space.run(pod("pair", one, two, container("none", extra=CUDA)))
        for which, count in (("one", 1), ("two", 2)):
            own = minors_of(space.cluster, live, which)
            assert (len(own), has(space.cluster, space.name, "pair", which)) == (count, self.given(own))
            uuids = [share["uuid"] for share in record(live, names.PLACEMENT)["containers"][which]]
            assert space.environment("pair", which)[names.CARDS_VARIABLE] == ",".join(uuids)
        assert has(space.cluster, space.name, "pair", "none") == Has()

    def check_attaching(self, space):
        def run(*arguments):
            space.cluster.kubectl("gpuslice", *arguments, "-n", space.name)
            return has(space.cluster, space.name, "notebook")

        space.run(pod("notebook", container(extra=CUDA), annotations=ATTACHABLE))
        assert has(space.cluster, space.name, "notebook") == self.given()
        (card,) = (card for card in space.cluster.inventory().cards if "T4" in card.model)
        assert run("attach", "notebook", "--memory=1Gi", "--model=T4") == self.given(frozenset([card.minor]))
        assert run("detach", "notebook") == self.given()

    def check_agent(self, cluster):
        (agent,) = cluster.release.pods("agent")
        nodes = ["/dev/nvidiactl", *(f"/dev/nvidia{card.minor}" for card in cluster.inventory().cards)]
        paths = [*nodes, f"{self.library}/libnvidia-ml.so.1"]
        script = f"import os; [os.open(path, os.O_RDONLY | os.O_NOCTTY) for path in {paths}]"
        cluster.kubectl(
            "exec", "-n", names.NAMESPACE, agent["metadata"]["name"], "--", "python3", "-c", script
        )
        return agent["spec"]["containers"][0]["securityContext"]

    def test_the_inventory_names_the_mode_and_the_agent_has_the_driver(self, cluster):
        inventory = cluster.inventory()
        assert (inventory.handover, len(inventory.cards), inventory.left_out) == (self.mode, 4, ())
        assert re.search(
            rf"node-1 .*\b{self.mode}\b", cluster.kubectl("gpuslice", "nodes", "-o", "wide").stdout
        )
        assert self.check_agent(cluster)["privileged"]

    def test_the_examples_run(self, space):
        space.cluster.kubectl("apply", "-n", space.name, "-f", demo.EXAMPLES)
        until(lambda: len(space.pods()) == 6, "the examples' pods")
        for live in space.wait(*space.pods()):
            which = live["spec"]["containers"][0]["name"]
            own = minors_of(space.cluster, live, which)
            assert has(space.cluster, space.name, live["metadata"]["name"], which) == self.given(own)

    def test_a_container_has_its_own_cards_and_no_other(self, space):
        self.check_two_containers(space)

    def test_a_plain_pod_has_nothing_where_an_unguarded_one_has_what_the_node_gives(self, space, cluster):
        space.run(pod("plain", container(extra=CUDA), **TOLERANT))
        assert has(cluster, space.name, "plain") == Has()
        everything = self.given(frozenset(card.minor for card in cluster.inventory().cards))
        with unguarded(cluster, "all") as (name, _):
            assert has(cluster, "kube-system", name) == (everything if self.obeys_variable else Has())

    def test_an_attachable_pod_has_the_driver_and_gets_a_card(self, space):
        self.check_attaching(space)

    def test_the_probe_passes(self, space):
        status, said = probe(space)
        assert (status, "and no other card" in said, f"{self.library}/libcuda.so" in said) == (
            0,
            True,
            True,
        ), said

    def test_a_mode_that_the_node_cannot_serve_offers_no_card_and_the_probe_says_why(self, space, cluster):
        force(cluster, self.unserved)
        assert len(cluster.inventory().left_out) == 4
        self.check_advice(space, "every card is left out")

    def check_advice(self, space, cause):
        status, said = probe(space)
        assert (status, cause in said) == (1, True), said
        assert re.search(rf"agent\.handover.*auto.*\b{self.mode}\b", said), said

    def test_an_agent_without_privilege_has_the_driver_too(self, cluster):
        install(cluster, "attach.enabled=false", "agent.driverLimits=false")
        context = self.check_agent(cluster)
        # Without a toolkit, only privilege gives the agent the cards.
        assert (
            context.get("privileged") if self.mode == "gke" else context["capabilities"] == {"drop": ["ALL"]}
        )
        assert cluster.inventory().handover == self.mode


class WithOurSpec:
    """For nodes where containers depend on the spec that the agent writes."""

    @pytest.mark.parametrize("agent", ["running", "restarted"])
    def test_our_spec_is_back_before_a_container_starts(self, space, cluster, agent):
        install(cluster)
        gpu, _ = space.run(
            pod("gpu", container(memory="1Gi")), pod("idle", container(), annotations=ATTACHABLE)
        )
        if agent == "restarted":
            cluster.stop("agent")
        try:
            assert cluster.processes.succeeds("empty", ["sh", "-c", f"rm {OUR_SPEC} && rm -f /var/run/cdi/*"])
            cluster.provisioner.install()
            for live in space.pods().values():
                cluster.release.signal(live, "SIGKILL")
            if agent == "restarted":
                failed = {"gpu", "idle"}.issubset
                until(
                    lambda: failed(warning.split(":")[0] for warning in space.warnings()),
                    "the kubelet to try",
                )
        finally:
            cluster.start("agent")
            cluster.wait_ready()

        def run_again():
            statuses = [live["status"]["containerStatuses"][0] for live in space.pods().values()]
            return all(status["restartCount"] and "running" in status["state"] for status in statuses)

        until(run_again, lambda: f"the containers to run again: {space.warnings()}")
        assert not [warning for warning in space.warnings() if "CDI" in warning]
        assert has(cluster, space.name, "gpu") == self.given(minors_of(cluster, gpu))
        assert has(cluster, space.name, "idle") == self.given()


class WithoutTheVariable:
    """For nodes whose default runtime is runc."""

    obeys_variable = False

    def test_forced_envvar_starts_without_the_driver_and_the_probe_says_why(self, space, cluster):
        force(cluster, "envvar")
        self.check_advice(space, "The container has no libcuda.so")


class TestOperator(WithoutTheVariable, EveryNode, WithOurSpec):
    node, mode, library, unserved = "operator", "operator", MULTIARCH, "cdi"

    def test_the_variable_alone_fails_under_the_class(self, cluster):
        uuid = cluster.inventory().cards[0].uuid
        with unguarded(cluster, uuid, runtimeClassName="nvidia") as (_, state):
            assert (
                f"unresolvable CDI devices management.nvidia.com/gpu={uuid}" in state["terminated"]["message"]
            )

    def test_pods_may_still_name_the_class(self, space, cluster):
        install(cluster)
        _, _, gpu = space.run(
            pod("plain", container(extra=CUDA), runtimeClassName="nvidia", **TOLERANT),
            pod("idle", container(extra=CUDA), runtimeClassName="nvidia", annotations=ATTACHABLE),
            pod("gpu", container(memory="1Gi", extra=CUDA), runtimeClassName="nvidia"),
        )
        found = [has(cluster, space.name, name) for name in ("plain", "idle", "gpu")]
        assert found == [Has(), self.given(), self.given(minors_of(cluster, gpu))]


class TestCdi(EveryNode, WithOurSpec):
    node, mode, library, unserved = "cdi", "cdi", "/usr/lib64", "operator"


class TestHardened(EveryNode):
    node, mode, library, unserved = "hardened", "cdi", "/usr/lib", "gke"
    obeys_variable = False

    def test_forced_envvar_works_through_the_mounts(self, space, cluster):
        force(cluster, "envvar")
        self.check_two_containers(space)
        space.delete("pair")
        until(lambda: not space.pods(), "the cards to be free")
        self.check_attaching(space)


class TestGke(WithoutTheVariable, EveryNode):
    node, mode, library, unserved = "gke", "gke", "/usr/local/nvidia/lib64", "cdi"


class TestLegacy(EveryNode):
    node, mode, library, unserved = "legacy", "envvar", MULTIARCH, "cdi"
