"""Creates, finishes and deletes pods, and feeds all that happens to them to the checker."""

import collections
import contextlib
import functools
import itertools
import json
import random
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from typing import Any

from bench.soaking import checker, claims
from bench.support import scale
from deploy.local import messages
from deploy.local.artifacts import images
from gpuslice.api import names
from gpuslice.k8s import kube

REAL, STANDIN = "node-1", "others"  # the two groups of nodes
_LIVE_PODS = {REAL: 12, STANDIN: 150}
REAL_FRACTION = 0.2
URGENT = "soak-urgent"  # a PriorityClass that does not preempt
_KEPT = "soak.example.com/kept"  # the load leaves it running
_WATCHED = "/api/v1/pods"
_OURS = {"labelSelector": checker.GROUP}
_LASTING = "trap 'exit 0' TERM; sleep 9999 & wait"
_VARIABLES = " ".join(f"${{{name}:-{checker.UNSET}}}" for name in checker.VARIABLES)
_REPORT = f'echo "saw {_VARIABLES}" >/dev/termination-log'
_TICK_SECONDS = 0.05
_WAITING_WHEN_FULL = 20
_BATCH = 8
_SIZES, _CORES, _INIT_SHARE = (1024, 2048, 4096, 8192), (0, 0, 10, 30), (512, 0)
_ODD_MIB = 4  # sizes differ by less, so that a pod's amounts tell it from its neighbours
_LEAD = 100  # pods by which one group may be ahead, so that it goes on while the other is down
_TIMEOUT_SECONDS = 300


def _wait(goal: str, reached: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not reached():
        if time.monotonic() > deadline:
            raise messages.ClusterError(f"gave up waiting for {goal} after {_TIMEOUT_SECONDS} s")
        time.sleep(_TICK_SECONDS)


class Load:
    def __init__(
        self,
        api: kube.Client,
        judge: checker.Checker,
        seed: int,
        *,
        only_real: bool = False,
        with_claims: bool = False,
    ) -> None:
        self.lock = threading.Lock()  # guards the checker
        self.created: collections.Counter[str] = collections.Counter()
        self.created_with_claims = 0
        self.failure: BaseException | None = None
        self._api = api
        self.only_real = only_real
        self._checker = judge
        self._rng = random.Random(seed)
        self._serial = 0
        self._due: dict[str, float] = {}  # by UID: when to delete it
        self._pool = futures.ThreadPoolExecutor(4)
        self._stopped = threading.Event()
        urgent = {"metadata": {"name": URGENT}, "value": 900, "preemptionPolicy": "Never"}
        with kube.ignoring(409):
            api.create("/apis/scheduling.k8s.io/v1/priorityclasses", urgent)
        self._with_claims, self._next_check = with_claims, 0.0
        if with_claims:
            sizes = [size + odd for size in _SIZES for odd in range(_ODD_MIB)]
            claims.create_templates(api, [_INIT_SHARE, *itertools.product(sizes, set(_CORES))])
        threading.Thread(target=self._follow, daemon=True).start()

    def close(self) -> None:
        self._stopped.set()
        self._pool.shutdown()

    def pods(self) -> list[checker.Pod]:
        if self.failure:
            raise self.failure
        with self.lock:
            return list(self._checker.pods.values())

    def fill(self) -> None:
        """Adds lasting pods until some must wait, and then makes room for a few of those."""
        self.remove(list(filter(claims.was_missed, self.pods())))
        while len(self.waiting()) < _WAITING_WHEN_FULL or not self._all_tried():
            self._add_batch()
            _wait("the scheduler to have tried every pod", self._all_tried)
        running = [pod for pod in self.pods() if pod["status"].get("phase") == "Running"]
        self.remove(self._rng.sample(running, min(len(running), 3)))

    def expect_reboot(self) -> None:
        with self.lock:
            on_node = (uid for uid, pod in self._checker.pods.items() if pod["spec"].get("nodeName") == REAL)
            self._checker.rebooted.update(on_node)

    def remove(self, pods: Sequence[checker.Pod]) -> None:
        """Returns once the checker has seen them go."""
        uids = {pod["metadata"]["uid"] for pod in pods}

        def are_gone() -> bool:
            left = [pod for pod in self.pods() if pod["metadata"]["uid"] in uids]
            for pod in left:
                if "deletionTimestamp" not in pod["metadata"]:
                    self.delete(pod, force=False)
            return not left

        _wait("the deleted pods to go", are_gone)

    def waiting(self) -> list[checker.Pod]:
        return [pod for pod in self.pods() if not pod["spec"].get("nodeName")]

    def step(self) -> None:
        pods, now = self.pods(), time.monotonic()
        if self._with_claims and now > self._next_check:
            self._next_check = now + 1
            with contextlib.suppress(kube.ApiError):
                self.check_claims()
        work: list[futures.Future[Any]] = [
            self._pool.submit(self.delete, pod, self._rng.random() < 0.5)
            for pod in pods
            if self._is_due(pod, now)
        ]
        live = collections.Counter(pod["spec"]["nodeSelector"][checker.GROUP] for pod in pods)
        # The real kubelet is the slower, so it sets the pace.
        due = int(self.created[REAL] / REAL_FRACTION) - self.created.total()
        groups = (
            []
            if self.only_real
            else [STANDIN] * min(_LIVE_PODS[STANDIN] - live[STANDIN], _BATCH, due + _LEAD)
        )
        if live[REAL] < _LIVE_PODS[REAL] and (due < _LEAD or self.only_real):
            groups.append(REAL)
        for group in groups:
            self._serial += 1
            work.append(self._pool.submit(self.create, self.manifest(f"p{self._serial}", group, self._rng)))
        for call in work:
            call.result()
        self._due = {
            uid: self._due[uid] for uid in self._due.keys() & {pod["metadata"]["uid"] for pod in pods}
        }
        time.sleep(_TICK_SECONDS)

    def start_lasting(self, count: int, annotations: Mapping[str, str] | None = None) -> list[checker.Pod]:
        """Returns once they run on the real kubelet, each after an init container with a share."""
        wanted = {f"{'planted' if annotations else 'kept'}-{uuid.uuid4().hex[:8]}" for _ in range(count)}
        for name in wanted:
            pod = _manifest(name, REAL, {checker.INIT: [64, 0], "c0": [64, 0]}, _LASTING)
            pod["metadata"]["annotations"] |= {_KEPT: "true", **(annotations or {})}
            pod["spec"]["priorityClassName"] = URGENT
            _wait("a pod to be admitted", functools.partial(self.create, pod))

        def started() -> list[checker.Pod]:
            ours = (pod for pod in self.pods() if pod["metadata"]["name"] in wanted)
            return [pod for pod in ours if pod["status"].get("phase") != "Pending"]

        _wait("the lasting pods to run", lambda: len(started()) == count)
        return started()

    def manifest(self, name: str, group: str, rng: random.Random) -> scale.Manifest:
        wants = {
            f"c{n}": [rng.choice(_SIZES) + rng.randrange(_ODD_MIB), rng.choice(_CORES)]
            for n in range(rng.choice([1, 1, 1, 2]))
        }
        ending = rng.choice(["exit 0", "exit 1", *[_LASTING] * (1 if group == REAL else 4)])
        if rng.random() < 0.1:
            wants[checker.INIT] = list(_INIT_SHARE)
        pod = _manifest(name, group, wants, ending)
        if rng.random() < 0.15:
            pod["spec"]["priorityClassName"] = URGENT
        if self._with_claims and rng.random() < 0.5:
            claims.convert(pod)
        return pod

    def add_claim_pod(self) -> None:
        pod = _manifest(f"claimer-{uuid.uuid4().hex[:8]}", STANDIN, {"c0": [_SIZES[0], 0]}, "exit 0")
        claims.convert(pod)
        self.create(pod)

    def check_claims(self) -> set[str]:
        """Returns the allocations that have no live pod, and the bound pods that lack one."""
        with self.lock:
            bound = self._checker.placements()
        listed = self._api.get(claims.PATH)["items"]
        with self.lock:
            return self._checker.check_claims(bound, listed)

    def create(self, pod: scale.Manifest) -> bool:
        try:
            self._api.text(scale.PODS, method="POST", body=pod)
        except kube.ApiError:  # the webhook or the API server is down
            time.sleep(0.2)
            return False
        with self.lock:
            self.created[pod["spec"]["nodeSelector"][checker.GROUP]] += 1
            self.created_with_claims += "resourceClaims" in pod["spec"]
        return True

    def delete(self, pod: checker.Pod, force: bool) -> None:
        options: dict[str, Any] = {
            "preconditions": {"uid": pod["metadata"]["uid"]},
            "gracePeriodSeconds": 0 if force else 5,
        }
        self._checker.deleted_by_load.add(pod["metadata"]["uid"])
        with contextlib.suppress(kube.ApiError):
            self._api.text(f"{scale.PODS}/{pod['metadata']['name']}", method="DELETE", body=options)

    def _add_batch(self) -> None:
        """Returns once the checker has seen them."""
        added: set[str] = set()

        def add() -> bool:
            self._serial += 1
            if self.create(self.manifest(name := f"p{self._serial}", STANDIN, self._rng)):
                added.add(name)
            return len(added) == _BATCH

        _wait("new pods to be admitted", add)
        _wait("the new pods to show", lambda: added <= {pod["metadata"]["name"] for pod in self.pods()})

    def _all_tried(self) -> bool:
        """Whether each pod without a node has been refused by the scheduler."""
        return all(pod["status"].get("conditions") for pod in self.waiting())

    def _is_due(self, pod: checker.Pod, now: float) -> bool:
        """Most pods get to run. A few are deleted whatever their state, also while they are being bound."""
        uid = pod["metadata"]["uid"]
        if _KEPT in pod["metadata"]["annotations"]:
            return False
        if uid not in self._due:
            self._due[uid] = now + self._rng.uniform(0, 0.3) if self._rng.random() < 0.05 else float("inf")
        if (pod["status"].get("phase") != "Pending" or claims.was_missed(pod)) and self._due[uid] == float(
            "inf"
        ):
            self._due[uid] = now + self._rng.uniform(0, 2)
        if self._due[uid] > now:
            return False
        self._due[uid] = now + 3  # again, should this deletion be lost
        return True

    def _follow(self) -> None:
        version = ""
        while not self._stopped.is_set():
            try:
                version = self._watch(version or self._list())
            except kube.ApiError:
                version = ""
                time.sleep(0.2)
            except Exception as error:
                self.failure = error
                return

    def _list(self) -> str:
        listed = self._api.get(_WATCHED, _OURS)
        with self.lock:
            self._checker.replace(listed["items"])
        return str(listed["metadata"]["resourceVersion"])

    def _watch(self, version: str) -> str:
        query = {"watch": "true", "resourceVersion": version, "timeoutSeconds": "30", **_OURS}
        for line in self._api.lines(_WATCHED, query, silence_seconds=40):
            event = json.loads(line)
            if event["type"] == "ERROR":
                return ""
            if self._stopped.is_set():  # the cluster is about to stop, which deletes its pods
                break
            with self.lock:
                self._checker.see(event["type"], event["object"])
            version = event["object"]["metadata"]["resourceVersion"]
        return version


def template(mib: int) -> scale.Manifest:
    """For a controller's pods on the stand-in nodes. They may be evicted, so they are not said to last."""
    pod = _manifest("", STANDIN, {"c0": [mib, 0]}, _LASTING)
    del pod["metadata"]["name"], pod["metadata"]["annotations"][checker.LASTS], pod["spec"]["restartPolicy"]
    return pod


def _manifest(name: str, group: str, wants: Mapping[str, list[int]], ending: str) -> scale.Manifest:
    containers = {
        container: {
            "name": container,
            "image": images.NAME,
            "command": ["sh", "-c", f"{_REPORT}; {'exit 0' if container == checker.INIT else ending}"],
            "resources": {"limits": {names.MEMORY: f"{mib}Mi", names.CORE: core}},
        }
        for container, (mib, core) in wants.items()
    }
    spec = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "nodeSelector": {checker.GROUP: group},
        "initContainers": [containers.pop(checker.INIT)] if checker.INIT in containers else [],
        "containers": list(containers.values()),
    }
    annotations = {
        checker.WANTS: json.dumps(wants),
        **({checker.LASTS: "true"} if ending == _LASTING else {}),
    }
    return {
        "metadata": {"name": name, "labels": {checker.GROUP: group}, "annotations": annotations},
        "spec": spec,
    }
