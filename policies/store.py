"""Mirrors the policy ConfigMaps. A bad edit leaves that ConfigMap's last good policies in force."""

from collections.abc import Callable

from gpuslice import documents, objects
from policies import loader, policyset

Report = Callable[[objects.ConfigMap, str], None]


class Store:
    """`report` is told of each new fault, once."""

    def __init__(self, report: Report) -> None:
        self.current = policyset.PolicySet()
        self._report = report
        self._good: dict[str, list[loader.Located]] = {}
        self._pending: dict[str, tuple[objects.ConfigMap, list[loader.Located]]] = {}
        self._problems: dict[str, str] = {}

    def put(self, config_map: objects.ConfigMap) -> None:
        uid = config_map.metadata.uid
        self._pending.pop(uid, None)
        try:
            found = loader.locate(config_map.data, f"ConfigMap {config_map.metadata.name}")
            loader.unique(found)
            self._pending[uid] = (config_map, found)
        except Exception as error:  # even a fault of the reader must not cost the other ConfigMaps
            self._reject(config_map, error)
        self._publish()

    def remove(self, config_map: objects.Object) -> None:
        for known in (self._good, self._pending, self._problems):
            known.pop(config_map.metadata.uid, None)
        self._publish()

    def _publish(self) -> None:
        # All edits together come first, since two ConfigMaps may have swapped a name.
        if self._adopt(list(self._pending)):
            for uid, (config_map, _) in list(self._pending.items()):
                if error := self._adopt([uid]):
                    self._reject(config_map, error)
        self.current = policyset.PolicySet(each.policy for found in self._good.values() for each in found)

    def _adopt(self, uids: list[str]) -> documents.DocumentError | None:
        good = {uid: found for uid, found in self._good.items() if uid not in uids}
        good |= {uid: self._pending[uid][1] for uid in uids}
        try:
            loader.unique(each for found in good.values() for each in found)
        except documents.DocumentError as error:
            return error
        self._good = good
        for uid in uids:
            del self._pending[uid]
            self._problems.pop(uid, None)
        return None

    def _reject(self, config_map: objects.ConfigMap, error: Exception) -> None:
        if self._problems.get(config_map.metadata.uid) != str(error):
            self._problems[config_map.metadata.uid] = str(error)
            self._report(config_map, str(error))
