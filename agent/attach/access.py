"""Changes which cards one container can use, by their UUIDs. Every method may raise `DeviceError`."""

import contextlib
from collections.abc import Collection, Iterable, Sequence

from agent.attach import containers
from agent.model import devices
from gpuslice.api import records, usage_reports

_NAMED_USERS = 8


class Access:
    def __init__(
        self,
        container: containers.Container | None,
        known: devices.Devices,
        uses: Sequence[usage_reports.Use] = (),
    ) -> None:
        """Without a `container`, no process runs in it. `uses` is what the driver last said of it."""
        self.running = container is not None
        self._container = container
        self._devices = known
        self._uses = uses

    def match(self, attached: set[str], *, revoked: set[str], others: set[str]) -> devices.DeviceError | None:
        """It is to have `attached`, and none of the rest. A failed grant is returned, not raised."""
        if not self._container:
            return None
        unwanted = [*map(self._devices.of, revoked)]
        for uuid in others - revoked - attached:
            with contextlib.suppress(devices.DeviceError):  # a card that has failed must not stop the rest
                unwanted.append(self._devices.of(uuid))
        try:
            shared = self._devices.shared() if attached else ()
            self._container.match([*map(self._devices.of, attached), *shared], unwanted)
        except devices.DeviceError as error:
            self._container.match((), unwanted)
            return error
        return None

    def paths(self, shares: Iterable[records.Share]) -> tuple[str, ...]:
        return tuple(f"/dev/{self._devices.of(share.uuid).name}" for share in shares)

    def beyond(
        self, leaving: Iterable[records.Share], kept: Iterable[records.Share], *, sure: bool = False
    ) -> set[str]:
        """The cards of `leaving` of which it may use more than it keeps or, with `sure`, is known to."""
        used = {use.uuid: use.used_mib for use in self._uses}
        within = {
            share.uuid
            for share in kept
            if (used[share.uuid] <= share.memory_mib if share.uuid in used else sure)
        }
        return {share.uuid for share in leaving} - within

    def users(self, uuids: Collection[str]) -> tuple[records.User, ...]:
        if not (self._container and uuids):
            return ()
        return tuple(self._container.users([*map(self._devices.of, uuids)], self._pids(uuids))[:_NAMED_USERS])

    def end_users(self, uuids: Collection[str]) -> None:
        if self._container:
            self._container.end([*map(self._devices.of, uuids)], self._pids(uuids))

    def _pids(self, uuids: Collection[str]) -> list[int]:
        return [pid for use in self._uses if use.uuid in uuids for pid in use.pids]
