"""Reads node and pod lists in the format of Alibaba's openb trace."""

import pathlib

from cli.simulation import csv_reader, workloads
from gpuslice.api import records, selection
from gpuslice.text import yaml_reader

_MOST_HOST = 10**12


def load(nodes: pathlib.Path, pods: pathlib.Path) -> workloads.Workload:
    return workloads.Workload(_machines(nodes), _shapes(pods))


def _machines(path: pathlib.Path) -> list[workloads.Machine]:
    machines = []
    lines: dict[str, int] = {}
    for row in csv_reader.read(path, ("cpu_milli", "memory_mib", "gpu", "sn", "model")):
        name = row.cells["sn"]
        if not name:
            raise row.error("sn", "give the node a name")
        if lines.setdefault(name, row.line) != row.line:
            raise row.error("sn", f"line {lines[name]} has that name too; rename or remove one")
        cards = row.number("gpu", records.MAX_CARDS)
        if cards and not row.cells["model"]:
            raise row.error("model", "name the model of the node's cards, such as T4")
        machines.append(workloads.Machine(name, *_host(row), cards, row.cells["model"]))
    if not any(machine.cards for machine in machines):
        raise yaml_reader.DocumentError(str(path), None, "no node has a card; add a row with gpu above 0")
    return machines


def _shapes(path: pathlib.Path) -> list[workloads.Shape]:
    rows = csv_reader.read(path, ("cpu_milli", "memory_mib", "num_gpu", "gpu_milli"), ("gpu_spec",))
    shapes = [_shape(row) for row in rows]
    if not any(shape.cards for shape in shapes):
        raise yaml_reader.DocumentError(
            str(path), None, "no pod asks for a GPU; add a row with num_gpu above 0"
        )
    return shapes


def _shape(row: csv_reader.Row) -> workloads.Shape:
    cards = row.number("num_gpu", records.MAX_CARDS)
    share = row.number("gpu_milli", workloads.CARD, empty=None if cards else 0)
    if cards and not share:
        raise row.error("gpu_milli", f"with num_gpu {cards}, write thousandths of a card from 1 to 1000")
    if share and not cards:
        raise row.error("gpu_milli", "with num_gpu 0, write 0, or give the pod a card")
    models = {model.strip() for model in row.cells["gpu_spec"].split("|")} - {""}
    if any(not selection.words(model) or {",", ";"} & set(model) for model in models):
        raise row.error("gpu_spec", "join models with |, as in T4|A10, or leave it empty for any")
    return workloads.Shape(*_host(row), cards, share, share, tuple(sorted(models)) if cards else ())


def _host(row: csv_reader.Row) -> tuple[int, int]:
    return row.number("cpu_milli", _MOST_HOST), row.number("memory_mib", _MOST_HOST)
