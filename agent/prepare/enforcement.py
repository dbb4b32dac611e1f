"""Tracks which limiters work on each card, and adds their variables and mounts to a container."""

import posixpath
import time
from collections.abc import Callable, Collection, Sequence

import msgspec

from agent.model import allocations, cards, limiters
from agent.node import pod_cache
from agent.prepare import framework_env
from gpuslice.api import attachments, objects, pod_allocations, records
from gpuslice.api import frameworks as framework_names

NOT_HELD = "LevelMissed"

_WAIT_SECONDS = 4.0  # for a limiter that is still starting
_PAUSE_SECONDS = 0.05


class Levels:
    def __init__(
        self,
        strongest_first: Sequence[limiters.Limiter] = (),
        watched: Callable[[str], bool] = lambda _: False,
        patience_seconds: float = _WAIT_SECONDS,
        warn: Callable[[objects.Pod, str, str], object] = lambda *_: None,
        by_variable: Callable[[], bool] = lambda: False,
    ) -> None:
        self._by_variable = by_variable
        self._warn = warn
        self.means = strongest_first
        self._watched = watched
        self._patience_seconds = patience_seconds
        self._instances: Collection[str] = ()
        self._last: tuple[object, cards.Reading] | None = None

    def of(self, uuid: str) -> tuple[str, ...]:
        found = tuple(limiter.level for limiter in self._means_for([uuid]) if limiter.covers(uuid))
        return (*found, records.WATCHED) if self._watched(uuid) else found

    def label(self, reading: cards.Reading) -> cards.Reading:
        """The reading with each card's levels. It is the same object for as long as nothing changes."""
        self._instances = {card.uuid for card in reading.cards if card.mig}
        levels = [self.of(card.uuid) for card in reading.cards]
        # A limit is put in place when the kubelet calls, so a limited card needs that call.
        starting = self._starting([card.uuid for card in reading.cards])
        by_variable = self._by_variable() and not starting
        last = self._last
        if last is None or last[0] != (reading, levels, by_variable):
            labelled = tuple(
                msgspec.structs.replace(
                    card,
                    level="".join(own[:1]),
                    also=own[1:],
                    by_variable=by_variable and set(own) <= {records.WATCHED},
                )
                for card, own in zip(reading.cards, levels, strict=True)
            )
            left_out = tuple(card for card in reading.left_out if not self._can_share(card, labelled))
            last = self._last = (
                (reading, levels, by_variable),
                reading._replace(cards=labelled, left_out=left_out),
            )
        return last[1]

    def equip(
        self, pod: objects.Pod, grant: allocations.Grant, found: Sequence[records.Card]
    ) -> allocations.Grant:
        """Refuses if a card has lost the level that the pod's policy required when it was placed."""
        required = pod_allocations.placement_of(pod).level
        self._wait_for(required, grant.shares)
        if attachments.of(pod):
            return msgspec.structs.replace(grant, for_another=True)
        detailed = (spec for spec in pod.spec.all_containers if isinstance(spec, pod_cache.Container))
        bare = pod_cache.Container(grant.container)
        known = next((spec for spec in detailed if spec.name == bare.name), bare) or pod_cache.Container(
            grant.container
        )
        additions = self._additions(pod, known, grant.shares, required)
        variables = framework_env.variables(
            grant.shares,
            found,
            wanted=_frameworks(pod),
            own=[variable.name for variable in known.env],
            unseen=bool(known.env_from),
            limited=records.has_level(additions, records.HARD),
        )
        variables |= framework_env.fractions(grant.shares, found, additions, _frameworks(pod))
        mounts: dict[str, str] = {}
        for added in additions.values():
            variables |= added.variables
            mounts |= {
                inside: path.replace(limiters.POD_UID, grant.uid) for inside, path in added.mounts.items()
            }
        read_only = sorted(path for added in additions.values() for path in added.read_only)
        return msgspec.structs.replace(
            grant,
            variables=tuple(variables.items()),
            mounts=tuple(mounts.items()),
            means=tuple(additions),
            read_only=tuple(read_only),
        )

    def before_start(self, grant: allocations.Grant) -> None:
        for limiter in self.means:
            if limiter.level in grant.means:
                limiter.before_start(grant)

    def stop(self) -> None:
        for limiter in self.means:
            limiter.stop()

    def _means_for(self, uuids: Sequence[str]) -> Sequence[limiters.Limiter]:
        """No limiter is known to work within a MIG instance."""
        return () if any(uuid in self._instances for uuid in uuids) else self.means

    def _starting(self, uuids: Sequence[str]) -> bool:
        return any(limiter.starting(uuid) for uuid in uuids for limiter in self._means_for([uuid]))

    def _can_share(self, left_out: records.LeftOut, found: Sequence[records.Card]) -> bool:
        """Whether a limiter lets containers share this card, although it admits only one process."""
        levels = next((card.levels for card in found if card.uuid == left_out.uuid), ())
        return any(
            isinstance(limiter, limiters.SharesExclusive) and limiter.shares_exclusive(left_out)
            for limiter in self.means
            if limiter.level in levels
        )

    def _additions(
        self, pod: objects.Pod, container: pod_cache.Container, shares: Sequence[records.Share], required: str
    ) -> dict[str, limiters.Edits]:
        own_paths = {posixpath.normpath(mount.mount_path) for mount in container.volume_mounts}
        found: dict[str, limiters.Edits] = {}
        for limiter in self._means_for([share.uuid for share in shares]):
            if limiter.level == records.PRELOAD != required and records.DRIVER in found:
                continue  # the driver needs nothing in the container's processes
            given = limiter.equip(shares)
            if given is not None and own_paths.isdisjoint(given.mounts):
                found[limiter.level] = given
                continue
            if given is not None:
                path = min(own_paths.intersection(given.mounts))
                problem = (
                    f"it mounts its own {path}, and level {limiter.level} needs that path; remove the mount"
                )
            elif any(limiter.starting(share.uuid) for share in shares):
                problem = f"level {limiter.level} was not ready in time; create the pod again to have it"
            elif isinstance(limiter, limiters.InAnotherPod) and (obstacle := limiter.obstacle(shares)):
                problem = f"level {limiter.level} is down: {obstacle}"
            else:
                continue
            if (
                required
                and not records.has_level(found, required)
                and self._is_last_hope(limiter, required, shares)
            ):
                raise allocations.Refusal(problem)
            self._warn(pod, NOT_HELD, f"Container {container.name} starts without a limit: {problem}")
        return found

    def _is_last_hope(
        self, limiter: limiters.Limiter, required: str, shares: Sequence[records.Share]
    ) -> bool:
        """Whether it would give the required level, and no weaker limiter can."""
        weaker = self.means[self.means.index(limiter) + 1 :]
        others = [other.level for other in weaker if all(other.covers(share.uuid) for share in shares)]
        return records.has_level([limiter.level], required) and not records.has_level(others, required)

    def _wait_for(self, level: str, shares: Sequence[records.Share]) -> None:
        deadline = time.monotonic() + self._patience_seconds
        while True:
            lacking = [share.uuid for share in shares if not records.has_level(self.of(share.uuid), level)]
            starting = self._starting([share.uuid for share in shares])
            if not (lacking or starting) or time.monotonic() >= deadline:
                break
            time.sleep(_PAUSE_SECONDS)
        if lacking:
            raise allocations.Refusal(
                f"its policy requires level {level}, which card {lacking[0]} has lost since the pod was "
                "placed; create the pod again, and read the log of the gpuslice agent on this node"
            )


def _frameworks(pod: objects.Pod) -> Sequence[str]:
    intent = pod.record(records.Intent)
    return intent.frameworks if intent and intent.frameworks is not None else framework_names.USUAL
