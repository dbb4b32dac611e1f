"""Finds the files of Alibaba's openb trace (Weng et al., USENIX ATC 2023) in the user's own copy."""

import pathlib

import click

from cli import options
from cli.simulation import traces, workloads


def option(*, required: bool) -> options.Decorator:
    return click.option(
        "--traces",
        required=required,
        type=click.Path(exists=True, file_okay=False, path_type=pathlib.Path),
        help="The directory of openb_node_list_gpu_node.csv and openb_pod_list_*.csv.",
    )


def load(directory: pathlib.Path, name: str) -> workloads.Workload:
    return traces.load(directory / "openb_node_list_gpu_node.csv", directory / f"openb_pod_list_{name}.csv")
