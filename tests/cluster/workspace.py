"""A namespace of a test's own, with what tests do to pods in it."""

import itertools
import json
import time
from concurrent import futures

from deploy.local import cluster as local_cluster
from deploy.local.components import helm_release
from gpuslice.api import names
from gpuslice.k8s import kube
from tests.webhook import helpers

IMAGE = "local/box:1"
POLICIES = f"/api/v1/namespaces/{names.NAMESPACE}/configmaps"
RUN = "env; echo started; trap 'exit 0' TERM; sleep 9999 & wait"
FINISH = "env; echo started; exit 0"
TIMEOUT_SECONDS = 300
_serial = itertools.count()


def until(check, what, seconds=TIMEOUT_SECONDS):
    """The first true result of `check`. The limit is only there to end a test that hangs."""
    deadline, pause = time.monotonic() + seconds, 0.02
    while not (result := check()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(pause)
        pause = min(pause * 1.3, 0.3)
    return result


def container(name="main", script=RUN, *, limits=None, extra=None, **native):
    """`native` limits go by their short names: memory="1Gi", memory_percent=25."""
    limits = {
        **(limits or {}),
        **{names.PREFIX + key.replace("_", "-"): amount for key, amount in native.items()},
    }
    fields = {"name": name, "image": IMAGE, "command": ["sh", "-c", script], "resources": {"limits": limits}}
    return {**fields, **(extra or {})}


def pod(name, *containers, annotations=None, labels=None, **spec):
    metadata = {"name": name, "annotations": annotations or {}, "labels": labels or {}}
    spec = {"containers": list(containers), "automountServiceAccountToken": False, **spec}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def workload(kind, template):
    """A controller of that kind for one pod."""
    name = template["metadata"]["name"]
    metadata = {"labels": {"app": name}, "annotations": template["metadata"]["annotations"]}
    spec = {"template": {"metadata": metadata, "spec": dict(template["spec"])}}
    if kind in ("Job", "CronJob"):
        spec["template"]["spec"]["restartPolicy"] = "Never"
    else:
        spec["selector"] = {"matchLabels": {"app": name}}
    if kind == "StatefulSet":
        spec["serviceName"] = name
    if kind == "CronJob":
        spec = {"schedule": "0 0 1 1 *", "jobTemplate": {"spec": spec}}
    group = "batch/v1" if "Job" in kind else "apps/v1"
    return {"apiVersion": group, "kind": kind, "metadata": {"name": name}, "spec": spec}


def record(live, annotation):
    return json.loads(live["metadata"]["annotations"][annotation])


def phase(live):
    return live["status"].get("phase")


class Workspace:
    def __init__(self, cluster, name):
        self.cluster, self.api, self.name = cluster, cluster.api, name
        self.root = f"/api/v1/namespaces/{name}"
        self.path = f"{self.root}/pods"
        self._policies = set()
        self._cards = None
        self.api.create("/api/v1/namespaces", {"metadata": {"name": name}})
        until(lambda: self.api.get(f"{self.root}/serviceaccounts")["items"], "the service account")

    def create(self, *pods):
        with futures.ThreadPoolExecutor(16) as pool:
            return list(pool.map(lambda manifest: self.api.create(self.path, manifest), pods))

    def apply(self, manifest, *, check=True):
        return self.cluster.kubectl(
            "-n", self.name, "apply", "-f", "-", input=json.dumps(manifest), check=check
        )

    def delete(self, name, *, force=False):
        self.api.delete(f"{self.path}/{name}", {"gracePeriodSeconds": "0"} if force else None)

    def pods(self, **query):
        return {live["metadata"]["name"]: live for live in self.api.get(self.path, query)["items"]}

    def events(self, **fields):
        selector = ",".join(f"{key}={value}" for key, value in fields.items())
        return self.api.get(f"{self.root}/events", {"fieldSelector": selector})["items"]

    def wait(self, *pod_names, phases=("Running",)):
        def arrived():
            live = self.pods()
            for name in live.keys() & set(pod_names):
                assert phase(live[name]) != "Failed" or "Failed" in phases, live[name]["status"]
            done = all(name in live and phase(live[name]) in phases for name in pod_names)
            return done and [live[name] for name in pod_names]

        return until(arrived, lambda: f"{pod_names} to be {phases}: {self.warnings()}")

    def warnings(self):
        return sorted(
            {
                f"{event['involvedObject']['name']}: {event['message']}"
                for event in self.events(type="Warning")
            }
        )

    def run(self, *pods):
        return self.wait(*(live["metadata"]["name"] for live in self.create(*pods)))

    def why_waiting(self, name):
        def message():
            conditions = self.pods()[name]["status"].get("conditions", [])
            return "".join(
                condition["message"] for condition in conditions if condition.get("reason") == "Unschedulable"
            )

        return until(message, f"{name} to be refused")

    def environment(self, pod_name, container_name="main"):
        """What the container itself printed when it started."""
        if local_cluster.STANDIN_ENVIRONMENT in self.api.get(f"{self.path}/{pod_name}")["metadata"].get(
            "annotations", {}
        ):
            return self.cluster.environment(self.name, pod_name, container_name)

        def printed():
            try:
                query = {"container": container_name}
                lines = list(self.api.lines(f"{self.path}/{pod_name}/log", query, silence_seconds=30))
            except kube.ApiError:
                return None
            return b"started" in lines and local_cluster.parse_variables(b"\n".join(lines).decode())

        return until(printed, lambda: f"{pod_name}/{container_name} to start: {self.warnings()}")

    def sees(self, pod_name, container_name="main"):
        """The (UUID, MiB, core) of each card, as told to the container."""
        found = self.environment(pod_name, container_name)
        # A runtime that applies CDI overwrites NVIDIA's variable, but it never names another card.
        cards = found.get(names.CARDS_VARIABLE)
        assert found[names.VISIBLE_DEVICES] in (cards, names.NO_DEVICES), found
        if not cards:
            return []
        columns = (
            found[key].split(",")
            for key in (names.CARDS_VARIABLE, names.MEMORY_VARIABLE, names.CORE_VARIABLE)
        )
        return [(uuid, int(mib), int(core)) for uuid, mib, core in zip(*columns, strict=True)]

    def check_placement(self, live):
        """Asserts that each container sees the placement written for it, and returns what they see."""
        seen = {}
        for name, shares in record(live, names.PLACEMENT)["containers"].items():
            seen[name] = self.sees(live["metadata"]["name"], name)
            assert seen[name] == [(share["uuid"], share["memoryMiB"], share["core"]) for share in shares]
        return seen

    def ledger(self):
        claims = json.loads(self.cluster.get("extender", "/ledger"))["claims"]
        return [claim for claim in claims if claim["cards"] != {}]

    def wait_for_restarted_kubelet(self):
        """The node's status is the old kubelet's, so `wait_ready` alone would return too soon."""
        self.run(pod("kubelet-is-back", container()))
        until(lambda: self.cluster.is_ready("agent"), "the agent to register again")
        self.cluster.wait_ready()

    def use_cards(self, *sizes):
        """Gives node-1 these cards until the test ends. A size alone is an A10."""
        self._cards = self._cards or [
            {"model": card.model, "memory": f"{card.memory_mib}Mi", "uuid": card.uuid}
            for card in self.cluster.inventory().cards
        ]
        self.cluster.set_cards(
            [{"model": "NVIDIA A10", "memory": s} if isinstance(s, str) else s for s in sizes]
        )
        return [card.uuid for card in self.cluster.inventory().cards]

    def set_policy(self, body, name="test", kind="PlacementPolicy", *, wait=True):
        """Stores a policy, and waits until it is in force. That needs the webhook and the scheduler."""
        data = {"policy.yaml": f"apiVersion: gpuslice.io/v1\nkind: {kind}\nname: {name}\n{body}\n"}
        if name in self._policies:
            self.api.patch(f"{POLICIES}/{name}", {"data": data})
        else:
            self.api.create(
                POLICIES, {"metadata": {"name": name, "labels": {names.POLICY: "true"}}, "data": data}
            )
            self._policies.add(name)
        if wait:
            self._wait_for_policies()

    def _wait_for_policies(self):
        """Edits arrive in order, so a component that applies a newer policy has all earlier edits."""
        name = f"newest-{next(_serial)}"
        labels = self.api.get(self.root)["metadata"]["labels"]
        rules = {
            "apiVersion": "gpuslice.io/v1",
            "kind": "PlacementPolicy",
            "name": name,
            "priority": 1000,
            "match": {"podLabels": {"probe": name}, "namespaceLabels": labels},
            "limits": {"memory": "2Mi"},
            "quota": {"memory": "1Mi"},
        }
        metadata = {"name": name, "labels": {names.POLICY: "true"}}
        self.api.create(POLICIES, {"metadata": metadata, "data": {"policy.yaml": json.dumps(rules)}})

        def probe(memory):
            return pod(
                name, container(memory=memory), labels={"probe": name}, annotations={names.MODELS: name}
            )

        def extender_has_it():
            self.create(probe("2Mi"))  # never placed, as there is no such model
            refusal = self.why_waiting(name)
            self.delete(name, force=True)
            return f"over the quota of policy {name!r}" in refusal

        try:
            until(
                lambda: all(name in refusal for refusal in self._refusals(probe("3Mi"))),
                "the webhook's policies",
            )
            until(extender_has_it, "the extender's policies")
        finally:
            self.api.delete(f"{POLICIES}/{name}")
        self.api.delete(f"{self.root}/events", {"fieldSelector": f"involvedObject.name={name}"})

    def _refusals(self, manifest):
        """What each replica of the webhook has against the pod."""
        if not self.cluster.release:
            try:
                self.api.create(self.path, manifest, {"dryRun": "All"})
            except kube.ApiError as error:
                return [str(error)]
            return [""]
        review = json.loads(helpers.review(manifest, namespace=self.name, dryRun=True))
        replicas = (live["metadata"]["name"] for live in self.cluster.release.pods("webhook"))
        answers = (
            self.api.create(f"{helm_release.PODS}/https:{replica}:10250/proxy/mutate", review)
            for replica in replicas
        )
        return [answer["response"].get("status", {}).get("message", "") for answer in answers]

    def close(self):
        for group, kinds in (
            ("batch", ("cronjobs", "jobs")),
            ("apps", ("deployments", "replicasets", "statefulsets", "daemonsets")),
        ):
            for kind in kinds:
                self.api.delete(
                    f"/apis/{group}/v1/namespaces/{self.name}/{kind}", {"propagationPolicy": "Background"}
                )
        for name in self._policies:
            self.api.delete(f"{POLICIES}/{name}")
        until(lambda: not self.api.delete(self.path, {"gracePeriodSeconds": "0"})["items"], "the pods to go")
        if self._cards:
            self.cluster.set_cards(self._cards)
        if self._policies:
            self._wait_for_policies()
