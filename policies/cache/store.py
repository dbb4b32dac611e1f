"""Keeps the policies of each ConfigMap. After a bad edit, its last good policies stay in force."""

import contextlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

from gpuslice.api import objects
from gpuslice.text import yaml_reader
from policies.api import policy_set
from policies.codec import loader

Data = Mapping[str, str]
Report = Callable[[objects.ConfigMap, str], None]

MOST_IN_ONE = 256 * 2**10  # bytes; more could not be checked within the API server's deadline
MOST_IN_ALL = 768 * 2**10  # the last good copies must fit into one ConfigMap


class ConfigMap(objects.ConfigMap):
    binary_data: dict[str, str] = {}  # noqa: RUF012 - msgspec copies the default


class _Version(NamedTuple):
    data: Data
    found: list[loader.Located]


class Store:
    """`report` is told of each new fault, once. Not thread-safe."""

    def __init__(self, report: Report) -> None:
        self.current = policy_set.PolicySet()
        self.problems: dict[str, str] = {}  # this and the rest are by ConfigMap name
        self._report = report
        self._live: dict[str, ConfigMap] = {}
        self._good: dict[str, _Version] = {}
        self._pending: dict[str, _Version] = {}
        self._restoring = False

    @property
    def good_data(self) -> dict[str, Data]:
        return {name: version.data for name, version in self._good.items()}

    def restore(self, saved: Mapping[str, Data]) -> None:
        """Starts from an earlier run's good data, so that a clash of names has the same winner as then."""
        self._restoring = True
        for name, data in saved.items():
            with contextlib.suppress(yaml_reader.DocumentError):  # saved by a release with other rules
                version = _read(ConfigMap(objects.Metadata(name=name), dict(data)))
                self._good = self._with({name: version})

    def finish_restoring(self) -> None:
        """Every ConfigMap has been put, so the restored ones that are missing were deleted meanwhile."""
        if not self._restoring:
            return
        self._good = {name: version for name, version in self._good.items() if name in self._live}
        self._publish()
        self._restoring = False
        for name, problem in self.problems.items():
            self._report(self._live[name], problem)

    def check(self, config_map: ConfigMap) -> None:
        """Raises `DocumentError` if this edit would not take effect."""
        self._check_size(config_map)
        name, version = config_map.metadata.name, _read(config_map)
        self._with({name: version})
        # An index that is already stored must not block an edit of something else.
        for error in loader.card_indexes(version.found, self._good[name].found if name in self._good else ()):
            raise error

    def put(self, config_map: ConfigMap) -> None:
        name = config_map.metadata.name
        self._live[name] = config_map
        self._pending.pop(name, None)
        try:
            self._pending[name] = _read(config_map)
        except Exception as error:  # even a fault of the reader must not cost the other ConfigMaps
            self._note(name, error)
        self._publish()

    def remove(self, config_map: objects.Object) -> None:
        name = config_map.metadata.name
        if name in self._live and self._live[name].metadata.uid != config_map.metadata.uid:
            return  # it has been created again
        for known in (self._live, self._good, self._pending, self.problems):
            known.pop(name, None)
        self._publish()

    def _check_size(self, config_map: ConfigMap) -> None:
        """What is stored already may be edited at any size, as long as it does not grow."""
        name, sizes = config_map.metadata.name, {key: _size(live.data) for key, live in self._live.items()}
        size = _size(config_map.data)
        if size <= sizes.pop(name, 0):
            return
        if size > MOST_IN_ONE:
            problem = f"it has {size >> 10} KiB, and the limit is {MOST_IN_ONE >> 10} KiB; split it"
        elif (total := size + sum(sizes.values())) > MOST_IN_ALL:
            problem = (
                f"with it, all policies have {total >> 10} KiB, and the limit is {MOST_IN_ALL >> 10} "
                "KiB; shorten them, for example by matching many namespaces with one policy"
            )
        else:
            return
        raise yaml_reader.DocumentError(f"ConfigMap {name}", None, problem)

    def _publish(self) -> None:
        # All edits together come first, since two ConfigMaps may have swapped a name.
        if self._adopt(list(self._pending)):
            while any(not self._adopt([name]) for name in list(self._pending)):
                pass  # one that is adopted may free a name for the next
            for name in list(self._pending):
                if error := self._adopt([name]):
                    self._note(name, error)
        policies = tuple(located.policy for name in sorted(self._good) for located in self._good[name].found)
        if policies != self.current.all:
            self.current = policy_set.PolicySet(policies)

    def _with(self, edits: dict[str, _Version]) -> dict[str, _Version]:
        # The edits go last, so that a clash is blamed on them.
        good = {name: version for name, version in self._good.items() if name not in edits} | edits
        loader.unique(located for version in good.values() for located in version.found)
        return good

    def _adopt(self, names: list[str]) -> yaml_reader.DocumentError | None:
        try:
            self._good = self._with({name: self._pending[name] for name in names})
        except yaml_reader.DocumentError as error:
            return error
        for name in names:
            if errors := loader.card_indexes(self._pending.pop(name).found):
                self._note(name, errors[0])  # all else in the ConfigMap is in force
            else:
                self.problems.pop(name, None)
        return None

    def _note(self, name: str, error: Exception) -> None:
        if self.problems.get(name) != str(error):
            self.problems[name] = str(error)
            if not self._restoring:
                self._report(self._live[name], str(error))


def _size(data: Data) -> int:
    return sum(len(text.encode(errors="replace")) for text in data.values())


def _read(config_map: ConfigMap) -> _Version:
    source = f"ConfigMap {config_map.metadata.name}"
    for key in config_map.binary_data:
        raise yaml_reader.DocumentError(f"{source}, key {key}", None, loader.BINARY_DATA)
    found = loader.locate(config_map.data, source)
    loader.unique(found)
    return _Version(config_map.data, found)
