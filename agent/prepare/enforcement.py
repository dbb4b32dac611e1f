"""Which means hold containers to their shares on each card, and what a container is started with for them."""

import contextlib
import posixpath
import time
from collections.abc import Callable, Sequence

import msgspec

from agent.model import allocations, cards, limiters
from agent.node import pod_cache
from agent.prepare import framework_env
from gpuslice.api import attachments, names, objects, pod_allocations, records
from gpuslice.api import frameworks as framework_names

NOT_HELD = "LevelMissed"

_PATIENCE_SECONDS = 4.0  # for a means that is still starting
_PAUSE_SECONDS = 0.05


class Levels:
    def __init__(
        self,
        strongest_first: Sequence[limiters.Means] = (),
        watched: Callable[[str], bool] = lambda _: False,
        patience_seconds: float = _PATIENCE_SECONDS,
        warn: Callable[[objects.Pod, str, str], object] = lambda *_: None,
    ) -> None:
        self._warn = warn
        self.means = strongest_first
        self._watched = watched
        self._patience_seconds = patience_seconds
        self._last: tuple[object, cards.Reading] | None = None

    def of(self, uuid: str) -> tuple[str, ...]:
        found = tuple(each.level for each in self.means if each.covers(uuid))
        return (*found, records.WATCHED) if self._watched(uuid) else found

    def label(self, reading: cards.Reading) -> cards.Reading:
        """The reading with each card's levels. It is the same object for as long as nothing changes."""
        levels = [self.of(card.uuid) for card in reading.cards]
        last = self._last
        if last is None or last[0] != (reading, levels):
            labelled = tuple(
                msgspec.structs.replace(card, level="".join(its[:1]), also=its[1:])
                for card, its in zip(reading.cards, levels, strict=True)
            )
            left_out = tuple(card for card in reading.left_out if not self._can_share(card, labelled))
            last = self._last = ((reading, levels), reading._replace(cards=labelled, left_out=left_out))
        return last[1]

    def equip(
        self, pod: objects.Pod, grant: allocations.Grant, found: Sequence[records.Card]
    ) -> allocations.Grant:
        """Refuses if a card has lost the level that the pod's policy required when it was placed."""
        required = pod_allocations.placement_of(pod).level
        self._await(required, grant.shares)
        if attachments.of(pod):
            return msgspec.structs.replace(grant, for_another=True)
        container = next(
            each for each in (*pod.spec.init_containers, *pod.spec.containers) if each.name == grant.container
        )
        known = (
            container if isinstance(container, pod_cache.Container) else pod_cache.Container(container.name)
        )
        equipment = self._equipment(pod, known, grant.shares, required)
        variables = framework_env.variables(
            grant.shares,
            found,
            wanted=_frameworks(pod),
            own=[each.name for each in known.env],
            unseen=bool(known.env_from),
            limited=records.DRIVER in equipment,
        )
        mounts: dict[str, str] = {}
        for each in equipment.values():
            variables |= each.variables
            mounts |= each.mounts
        return msgspec.structs.replace(
            grant, variables=tuple(variables.items()), mounts=tuple(mounts.items()), means=tuple(equipment)
        )

    def before_start(self, grant: allocations.Grant) -> None:
        for each in self.means:
            if each.level in grant.means:
                each.before_start(grant)

    def stop(self) -> None:
        for each in self.means:
            each.stop()

    def _can_share(self, left_out: records.LeftOut, found: Sequence[records.Card]) -> bool:
        """Whether a limiter lets containers share this card, although it admits only one process."""
        levels = next((card.levels for card in found if card.uuid == left_out.uuid), ())
        return any(
            isinstance(limiter, limiters.SharesExclusive) and limiter.shares_exclusive(left_out)
            for limiter in self.means
            if limiter.level in levels
        )

    def _equipment(
        self, pod: objects.Pod, container: pod_cache.Container, shares: Sequence[records.Share], required: str
    ) -> dict[str, limiters.Equipment]:
        own_paths = {posixpath.normpath(each.mount_path) for each in container.volume_mounts}
        found = {}
        for each in self.means:
            given = each.equip(shares)
            if given is not None and own_paths.isdisjoint(given.mounts):
                found[each.level] = given
                continue
            if given is not None:
                path = min(own_paths.intersection(given.mounts))
                problem = (
                    f"it mounts its own {path}, and level {each.level} needs that path; remove the mount"
                )
            elif any(each.starting(share.uuid) for share in shares):
                problem = f"level {each.level} was not up in time; create the pod again to have it"
            elif isinstance(each, limiters.InAnotherPod) and (obstacle := each.obstacle(shares)):
                problem = f"level {each.level} is down: {obstacle}"
            else:
                continue
            if each.level == required:
                raise allocations.Refusal(problem)
            self._warn(pod, NOT_HELD, f"Container {container.name} is not held at every level: {problem}")
        return found

    def _await(self, level: str, shares: Sequence[records.Share]) -> None:
        deadline = time.monotonic() + self._patience_seconds
        while True:
            short = [each.uuid for each in shares if level and level not in self.of(each.uuid)]
            starting = any(each.starting(share.uuid) for each in self.means for share in shares)
            if not (short or starting) or time.monotonic() >= deadline:
                break
            time.sleep(_PAUSE_SECONDS)
        if short:
            raise allocations.Refusal(
                f"its policy requires level {level}, which card {short[0]} has lost since the pod was "
                "placed; create the pod again, and read the log of the gpuslice agent on this node"
            )


def _frameworks(pod: objects.Pod) -> Sequence[str]:
    with contextlib.suppress(records.RecordError):
        wanted = records.decode(records.Intent, pod.metadata.annotations.get(names.INTENT, "")).frameworks
        if wanted is not None:
            return wanted
    return framework_names.USUAL
