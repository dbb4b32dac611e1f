"""Keeps the modules and names of earlier releases importable. gpuslice's own code never uses them.

`moved.txt` is the table. An old module is the same object as its successor, so `isinstance` and patching
hold across both. Nothing is loaded until it is asked for.
"""

import functools
import importlib
import pathlib
import pkgutil
import sys
from collections.abc import Sequence
from importlib import abc, machinery
from types import ModuleType

_NO_SUCCESSOR = "-"


@functools.cache
def _table() -> tuple[dict[str, str], dict[str, dict[str, str]]]:
    """Each old module's successor, and by today's module, where each name that left it went."""
    lines = pathlib.Path(__file__).with_name("moved.txt").read_text(encoding="utf-8").splitlines()
    rows = [line.split() for line in lines if line and not line.startswith("#")]
    modules = {old: new for old, new in rows if ":" not in old}
    names: dict[str, dict[str, str]] = {}
    for old, new in rows:
        module, _, name = old.partition(":")
        if name:
            successor = modules.get(module, _NO_SUCCESSOR)
            names.setdefault(module if successor == _NO_SUCCESSOR else successor, {})[name] = new
    return modules, names


def _add_old_names(module: ModuleType) -> ModuleType:
    old_names = _table()[1].get(module.__name__, {})

    def look_up(name: str) -> object:
        if name not in old_names:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(old_names[name])

    vars(module).setdefault("__getattr__", look_up)
    return module


class _KeptLoader(machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(_add_old_names(module))


class _Importer(abc.MetaPathFinder, abc.Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        modules, names = _table()
        if name in modules:
            return machinery.ModuleSpec(name, self, is_package=modules[name] == _NO_SUCCESSOR)
        spec = machinery.PathFinder.find_spec(name, path) if name in names else None
        if spec and spec.origin:
            spec.loader = _KeptLoader(name, spec.origin)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        successor = _table()[0][module.__name__]
        found = module if successor == _NO_SUCCESSOR else importlib.import_module(successor)
        sys.modules[module.__name__] = _add_old_names(found)


sys.meta_path.insert(0, _Importer())
