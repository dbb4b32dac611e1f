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
        self._rejected: dict[str, tuple[objects.ConfigMap, str]] = {}

    def put(self, config_map: objects.ConfigMap) -> None:
        self._try(config_map)
        self._publish()

    def remove(self, config_map: objects.Object) -> None:
        self._good.pop(config_map.metadata.uid, None)
        self._rejected.pop(config_map.metadata.uid, None)
        self._publish()

    def _try(self, config_map: objects.ConfigMap) -> None:
        uid = config_map.metadata.uid
        others = [each for other, found in self._good.items() if other != uid for each in found]
        earlier = self._rejected.pop(uid, None)
        try:
            found = loader.locate(config_map.data, f"ConfigMap {config_map.metadata.name}")
            loader.unique([*others, *found])
        except documents.DocumentError as error:
            self._rejected[uid] = (config_map, str(error))
            if not earlier or earlier[1] != str(error):
                self._report(config_map, str(error))
        else:
            self._good[uid] = found

    def _publish(self) -> None:
        # The change may have freed a name that another ConfigMap was refused for.
        for config_map, _ in list(self._rejected.values()):
            self._try(config_map)
        self.current = policyset.PolicySet(each.policy for found in self._good.values() for each in found)
