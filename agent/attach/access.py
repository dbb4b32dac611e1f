"""One container's access to cards, by their UUIDs. Every method may raise `DeviceError`."""

import contextlib
from collections.abc import Collection, Iterable, Sequence

from agent.attach import cards, containers, devices
from gpuslice import records, usages

_NAMED_USERS = 8


class Access:
    def __init__(
        self, container: containers.Container | None, known: cards.Devices, uses: Sequence[usages.Use] = ()
    ) -> None:
        """Without a `container`, no process runs in it. `uses` is what the driver last said of it."""
        self.running = container is not None
        self._container = container
        self._known = known
        self._uses = uses

    def match(self, attached: set[str], *, revoked: set[str], others: set[str]) -> None:
        """It is to have `attached`, and none of the rest."""
        if not self._container:
            return
        unwanted = [*map(self._known.of, revoked - attached)]
        for uuid in others - revoked - attached:
            with contextlib.suppress(devices.DeviceError):  # a card that has failed must not stop the rest
                unwanted.append(self._known.of(uuid))
        shared = self._known.shared() if attached else ()
        self._container.match([*map(self._known.of, attached), *shared], unwanted)

    def paths(self, shares: Iterable[records.Share]) -> tuple[str, ...]:
        return tuple(f"/dev/{self._known.of(share.uuid).name}" for share in shares)

    def beyond(self, leaving: Iterable[records.Share], kept: Iterable[records.Share]) -> set[str]:
        """The cards of `leaving`, but for those of which it is known to use no more than it keeps."""
        used = {each.uuid: each.used_mib for each in self._uses}
        within = {
            share.uuid for share in kept if used.get(share.uuid, share.memory_mib + 1) <= share.memory_mib
        }
        return {share.uuid for share in leaving} - within

    def users(self, uuids: Collection[str]) -> tuple[records.User, ...]:
        if not (self._container and uuids):
            return ()
        return tuple(self._container.users([*map(self._known.of, uuids)], self._pids(uuids))[:_NAMED_USERS])

    def end_users(self, uuids: Collection[str]) -> None:
        if self._container:
            self._container.end([*map(self._known.of, uuids)], self._pids(uuids))

    def _pids(self, uuids: Collection[str]) -> list[int]:
        return [pid for each in self._uses if each.uuid in uuids for pid in each.pids]
