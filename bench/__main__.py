"""Runs the benchmark that is named, or all of them. Each ends with one line of JSON."""

import importlib
import os
import pkgutil
import sys

import click

import bench
from gpuslice.text import spelling, yaml_reader


def benchmarks() -> dict[str, click.Command]:
    names = [
        module.name for module in pkgutil.iter_modules(bench.__path__) if not module.name.startswith("_")
    ]
    modules = {name.replace("_", "-"): importlib.import_module(f"bench.{name}") for name in names}
    return {name: module.command for name, module in modules.items() if hasattr(module, "command")}


def run_all(known: dict[str, click.Command], traces: str | None) -> None:
    for name, command in known.items():
        option = next((param for param in command.params if param.name == "traces"), None)
        if option and option.required and not traces:
            click.echo(f"{name}: skipped, as it needs a directory of traces; pass --traces DIR", err=True)
            continue
        if problem := getattr(sys.modules[command.callback.__module__], "lacking", str)():
            click.echo(f"{name}: skipped, as {problem}", err=True)
            continue
        click.echo(f"{name}:", err=True)
        command.main(["--traces", traces] if option and traces else [], name, standalone_mode=False)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--traces", metavar="DIR", help="Without NAME: the traces, for the benchmarks that take them.")
@click.argument("name", required=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def main(traces: str | None, name: str | None, arguments: tuple[str, ...]) -> None:
    """Run the benchmark NAME, or every benchmark."""
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):  # before numpy loads: runs fill the cores
        os.environ.setdefault(variable, "1")
    known = benchmarks()
    if name and name not in known:
        raise click.UsageError(
            f"there is no benchmark {spelling.quote(name)}; {spelling.advice(name, known)}"
        )
    try:
        if name:
            known[name].main([*(["--traces", traces] if traces else []), *arguments], f"bench {name}")
        else:
            run_all(known, traces)
    except yaml_reader.DocumentError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main(prog_name="python -m bench")
