"""Judges the soak from the API server's own history. It imports nothing of gpuslice, so it shares no mistake.

It believes the first placement that it sees on a pod, and the request as the load wrote it down. A later
placement counts only as the answer to a resize, and must have the same cards and a size that was asked for.
"""

import collections
import itertools
import json
import operator
from collections.abc import Collection, Iterable, Mapping
from typing import Any

Pod = dict[str, Any]
Amounts = dict[str, tuple[int, int]]  # by card UUID: MiB and core

WANTS = "soak.example.com/wants"  # by container: MiB and core
LASTS = "soak.example.com/lasts"  # its containers run until the pod is deleted
GROUP = "soak.example.com/group"
GANG_SIZE = "gpuslice.io/gang-size"  # it groups the pods of one controller
VARIABLES = ("NVIDIA_VISIBLE_DEVICES", "GPUSLICE_CARDS", "GPUSLICE_MEMORY_MIB", "GPUSLICE_CORE")
UNSET = "-"
INIT = "init"  # the name of an init container, which asks for no more than the first container
_PLACEMENT = "gpuslice.io/placement"
_RECORDED = "standin.gpuslice.io/env"


class Checker:
    def __init__(self, cards: Mapping[str, tuple[str, str, int]], *, first_release: bool = False) -> None:
        """`cards` gives each UUID's node, group and MiB. The first release sets no GPUSLICE_CARDS."""
        self._first_release = first_release
        self.pods: dict[str, Pod] = {}
        self.wrong_card: set[str] = set()
        self.evidence: list[str] = []  # for each of those, what was told and what was placed
        self.over_committed: set[str] = set()
        self.verified: collections.Counter[str] = collections.Counter()  # by group
        self.refused_by_kubelet: dict[str, str] = {}
        self.lost: dict[str, str] = {}  # by UID: running pods that ended although nobody asked
        self.lost_to_reboots: set[str] = set()
        self.deleted_by_load: set[str] = set()
        self.rebooted: set[str] = set()  # the pods that were on a node when it went down
        self.sizes_asked: dict[str, set[int]] = collections.defaultdict(set)  # by UID, in MiB
        self.claims_verified: set[str] = set()
        self._running: set[str] = set()
        self._arrival: dict[str, int] = {}
        self._serial = itertools.count()
        self._cards = cards
        self._shares: dict[str, dict[str, list[dict[str, Any]]]] = {}
        self._allocated: dict[str, Amounts] = {}
        self._checked: set[str] = set()

    def replace(self, pods: Iterable[Pod]) -> None:
        """After a gap in the history: those that have ended go first, as they must have."""
        current = {pod["metadata"]["uid"]: pod for pod in pods}
        for uid in self.pods.keys() - current.keys():
            self.see("DELETED", self.pods[uid])
        for pod in sorted(current.values(), key=lambda listed: not _finished(listed)):
            self.see("MODIFIED", pod)

    def see(self, change: str, pod: Pod) -> None:
        uid, annotations = pod["metadata"]["uid"], pod["metadata"].get("annotations", {})
        self.pods[uid] = pod
        self._arrival.setdefault(uid, next(self._serial))
        self._check_lasts(uid, pod, gone=change == "DELETED")
        if pod["spec"].get("nodeName") and uid not in self._shares:
            self._shares[uid] = json.loads(annotations[_PLACEMENT])["containers"]
            if not _finished(pod):
                self._allocate(uid)
        if uid in self.sizes_asked and uid in self._allocated:
            self._check_size(uid, pod)
        if uid in self._shares and uid not in self._checked:
            self._check_containers(uid, pod)
        if pod["status"].get("reason") == "UnexpectedAdmissionError":
            if uid in self.rebooted:
                self.lost_to_reboots.add(uid)
            else:
                self.refused_by_kubelet[uid] = pod["status"]["message"]
        if change == "DELETED" or _finished(pod):
            self._allocated.pop(uid, None)
        if change == "DELETED":
            del self.pods[uid], self._arrival[uid]
            self._shares.pop(uid, None)
            self._checked.discard(uid)

    def leaked(self, claims: Iterable[Mapping[str, Any]]) -> set[str]:
        """The pods for which the extender's ledger differs from what is really held."""
        in_ledger = {
            claim["uid"]: {
                uuid: (load["memoryMiB"], load["core"]) for uuid, load in (claim["cards"] or {}).items()
            }
            for claim in claims
        }
        return {
            uid
            for uid in in_ledger.keys() | self._allocated.keys()
            if in_ledger.get(uid) != self._allocated.get(uid)
        }

    def placements(self) -> dict[str, dict[str, list[dict[str, Any]]]]:
        """Of the pods with claims that hold cards now."""
        return {
            uid: self._shares[uid] for uid in self._allocated if "resourceClaims" in self.pods[uid]["spec"]
        }

    def check_claims(
        self, placements: Mapping[str, Mapping[str, list[dict[str, Any]]]], claims: Iterable[Pod]
    ) -> set[str]:
        """`placements` are from before the claims were listed. Returns what only one of the two has."""
        unmatched = {f"{uid}/{name}" for uid, containers in placements.items() for name in containers}
        for claim in claims:
            if not (allocation := claim["status"].get("allocation")):
                continue
            uid = claim["metadata"]["ownerReferences"][0]["uid"]
            name = claim["metadata"]["annotations"]["resource.kubernetes.io/pod-claim-name"]
            unmatched ^= {f"{uid}/{name}"}
            for share in placements.get(uid, {}).get(name, ()):
                (result,) = allocation["devices"]["results"]
                memory, core = (result["consumedCapacity"][key] for key in ("memory", "core"))
                mib = int(memory[:-2]) * {"Mi": 1, "Gi": 1024}[memory[-2:]]
                placed = (
                    self._cards[share["uuid"]][0],
                    share["uuid"].lower(),
                    share["memoryMiB"],
                    share["core"],
                )
                self.claims_verified.add(claim["metadata"]["uid"])
                if (
                    result["pool"],
                    result["device"],
                    mib,
                    int(core),
                ) != placed and uid not in self.wrong_card:
                    self.wrong_card.add(uid)
                    self.evidence.append(
                        f"claim {claim['metadata']['name']} has {result}, and its pod {share}"
                    )
        # A pod whose Binding was lost keeps the allocation while it waits, and nothing counts that.
        waiting = {uid for uid, pod in self.pods.items() if not pod["spec"].get("nodeName")}
        return {key for key in unmatched if key.partition("/")[0] not in waiting}

    def stuck(self) -> set[str]:
        """Pods that are bound and do not start, or that wait though a node has room and nothing is broken."""
        used = self._used()
        unstarted = {uid for uid in self._allocated if self.pods[uid]["status"].get("phase") == "Pending"}
        return unstarted | {
            uid
            for uid, pod in self.pods.items()
            if not pod["spec"].get("nodeName") and self._has_room(pod, used)
        }

    def passed_over(self, waited: Collection[str]) -> set[str]:
        """Of the pods that `waited` when one room came free, those whose turn a pod behind them took."""
        served = [uid for uid in waited if uid in self._allocated]
        if any(uid in self._shares and uid not in self._allocated for uid in waited):
            return (
                set()
            )  # one was served and has finished, so its room came free only after the others' turns
        return {
            uid
            for uid in waited
            if uid in self.pods and not self.pods[uid]["spec"].get("nodeName")
            if (behind := [other for other in served if self._rank(other) > self._rank(uid)])
            if self._has_room(self.pods[uid], self._used(without=behind))
        }

    def partial_gangs(self) -> set[str]:
        """The controllers of which some pods have a node, and fewer than their gang's size."""
        return {
            owner
            for owner, pods in self._jobs().items()
            if 0 < sum("nodeName" in pod["spec"] for pod in pods) < _size(pods[0])
        }

    def below_guarantee(self, guarantees: Mapping[str, float]) -> set[str]:
        """The namespaces with a waiting pod or gang that their guarantee, in cards, has room for."""
        held, waiting = collections.Counter[str](), []
        for pods in self._jobs().values():
            namespace = pods[0]["metadata"]["namespace"]
            unbound = [pod for pod in pods if "nodeName" not in pod["spec"]]
            held[namespace] += sum(map(self._hundredths, pods)) - sum(map(self._hundredths, unbound))
            waiting += [(namespace, sum(map(self._hundredths, unbound)))] if unbound else []
        return {name for name, need in waiting if held[name] + need <= 100 * guarantees.get(name, 0)}

    def _jobs(self) -> dict[str, list[Pod]]:
        """The pods that are not ending: by gang, and one by one."""
        jobs = collections.defaultdict(list)
        for uid, pod in self.pods.items():
            if not (_finished(pod) or "deletionTimestamp" in pod["metadata"]):
                jobs[pod["metadata"]["ownerReferences"][0]["uid"] if _size(pod) > 1 else uid].append(pod)
        return jobs

    def _hundredths(self, pod: Pod) -> int:
        """Of a card. All cards are of one size."""
        card_mib = next(iter(self._cards.values()))[2]
        return sum(max(100 * mib // card_mib, core) for mib, core in _wants(pod).values())

    def _rank(self, uid: str) -> tuple[int, str, int]:
        pod = self.pods[uid]
        return (
            -pod["spec"].get("priority", 0),
            pod["metadata"].get("creationTimestamp", ""),
            self._arrival[uid],
        )

    def _has_room(self, pod: Pod, used: Mapping[str, list[int]]) -> bool:
        free: dict[str, list[tuple[int, int]]] = collections.defaultdict(list)
        for uuid, (node, group, mib) in self._cards.items():
            if group == pod["spec"]["nodeSelector"][GROUP]:
                free[node].append((mib - used[uuid][0], 100 - used[uuid][1]))
        wants = [amounts for name, amounts in _wants(pod).items() if name != INIT]
        return any(_fits(wants, cards) for cards in free.values())

    def _check_lasts(self, uid: str, pod: Pod, *, gone: bool) -> None:
        states = [status["state"] for status in pod["status"].get("containerStatuses", ())]
        runs = bool(states) and all("running" in state for state in states)
        if runs and not (gone or _finished(pod) or "deletionTimestamp" in pod["metadata"]):
            if LASTS in pod["metadata"].get("annotations", {}):
                self._running.add(uid)
        elif uid in self._running:
            self._running.remove(uid)
            if uid in self.rebooted:
                self.lost_to_reboots.add(uid)
            elif uid not in self.deleted_by_load:
                self.lost[uid] = f"{pod['metadata'].get('name')}: {pod['status'].get('phase')}, {states}"

    def _used(self, without: Collection[str] = ()) -> dict[str, list[int]]:
        used = {uuid: [0, 0] for uuid in self._cards}
        for amounts in (amounts for uid, amounts in self._allocated.items() if uid not in without):
            for uuid, (mib, core) in amounts.items():
                used[uuid][0] += mib
                used[uuid][1] += core
        return used

    def _allocate(self, uid: str) -> None:
        amounts = self._allocated[uid] = {}
        for name, (share,) in sorted(self._shares[uid].items(), key=lambda item: item[0] == INIT):
            mib, core = amounts.get(share["uuid"], (0, 0))
            combine = max if name == INIT else operator.add  # it has ended before the others start
            amounts[share["uuid"]] = (combine(mib, share["memoryMiB"]), combine(core, share["core"]))
        used = self._used()
        if any(used[uuid][0] > self._cards[uuid][2] or used[uuid][1] > 100 for uuid in amounts):
            self.over_committed.add(uid)

    def _check_size(self, uid: str, pod: Pod) -> None:
        shares = json.loads(pod["metadata"]["annotations"][_PLACEMENT])["containers"]
        for name, (old,) in self._shares[uid].items():
            (new,) = shares[name]
            if new not in [old, *(old | {"memoryMiB": mib} for mib in self.sizes_asked[uid])]:
                self.wrong_card.add(uid)
                self.evidence.append(f"{pod['metadata'].get('name')} went from {old} to {new} unasked")
        if shares != self._shares[uid]:
            self._shares[uid] = shares
            self._allocate(uid)

    def _check_containers(self, uid: str, pod: Pod) -> None:
        seen = _seen_inside(pod)
        for name, told in seen.items():
            (share,) = self._shares[uid][name]
            mib, core = _wants(pod)[name]
            right = _right_variables(pod, share["uuid"], mib, core)
            right += [[share["uuid"], UNSET, str(mib), str(core)]] * self._first_release
            if told not in right or self._cards[share["uuid"]][0] != pod["spec"]["nodeName"]:
                if uid not in self.wrong_card:
                    where = f"{pod['metadata'].get('name')}/{name} ({uid}) on {pod['spec']['nodeName']}"
                    self.evidence.append(f"{where} saw {told}, and was placed with {share}")
                self.wrong_card.add(uid)
        if len(seen) == len(self._shares[uid]):
            self._checked.add(uid)
            self.verified[pod["spec"]["nodeSelector"][GROUP]] += 1


def _finished(pod: Pod) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed")


def _size(pod: Pod) -> int:
    return int(pod["metadata"]["annotations"].get(GANG_SIZE, 1))


def _wants(pod: Pod) -> dict[str, list[int]]:
    return dict(json.loads(pod["metadata"]["annotations"][WANTS]))


def _right_variables(pod: Pod, uuid: str, mib: int, core: int) -> list[list[str]]:
    # A runtime that applies CDI overwrites NVIDIA's variable.
    right = [[visible, uuid, str(mib), str(core)] for visible in (uuid, "void")]
    if pod["metadata"].get("deletionGracePeriodSeconds") == 0:
        # The kubelet may have lost the agent's answer. The webhook's variable still names the pod's card.
        right.append([uuid, UNSET, UNSET, UNSET])
    return right


def _seen_inside(pod: Pod) -> dict[str, list[str]]:
    """A real container leaves its variables as its termination message."""
    if recorded := pod["metadata"].get("annotations", {}).get(_RECORDED):
        return {
            name: [found.get(variable, UNSET) for variable in VARIABLES]
            for name, found in json.loads(recorded).items()
        }
    messages = {
        status["name"]: status["state"].get("terminated", {}).get("message", "")
        for status in (
            *pod["status"].get("initContainerStatuses", ()),
            *pod["status"].get("containerStatuses", ()),
        )
    }
    return {name: text.split()[1:] for name, text in messages.items() if text.startswith("saw")}


def _fits(wants: list[list[int]], cards: list[tuple[int, int]]) -> bool:
    if not wants:
        return True
    mib, core = wants[0]
    return any(
        _fits(wants[1:], [*cards[:n], (free_mib - mib, free_core - core), *cards[n + 1 :]])
        for n, (free_mib, free_core) in enumerate(cards)
        if free_mib >= mib and free_core >= core
    )
