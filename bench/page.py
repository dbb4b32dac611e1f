"""The time until Chromium has drawn the first cards of `gpuslice ui`, on a large cluster."""

import contextlib
import importlib.util
import json
import os
import pathlib
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from bench import view

if TYPE_CHECKING:
    from playwright import sync_api

_GPUSLICE = pathlib.Path(sys.executable).with_name("gpuslice")
_SETTLE_SECONDS = 2  # Chromium keeps two cores busy for a second after it has opened the blank pages
# A task that is queued in a frame's callback runs once that frame is painted.
_PAINTED = """() => new Promise((done) => {
  const look = () => document.querySelector(".card .slice") ? setTimeout(done) : requestAnimationFrame(look);
  requestAnimationFrame(look);
  setTimeout(done, 120000);
})"""


def lacking() -> str:
    """What keeps `browser` from working, if anything."""
    if not importlib.util.find_spec("playwright"):
        return "playwright is not installed: run `.venv/bin/pip install playwright`"
    return "" if shutil.which("chromium") else "chromium is not on PATH: install the package of that name"


@contextlib.contextmanager
def browser() -> Iterator["sync_api.Browser"]:
    from playwright import sync_api

    with sync_api.sync_playwright() as driver:
        flags = ["--disable-gpu", "--disable-quic"]
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@contextlib.contextmanager
def serving(kubeconfig: pathlib.Path, *arguments: str) -> Iterator[str]:
    """The URL of a real `gpuslice ui`."""
    command = [str(_GPUSLICE), "ui", "--kubeconfig", str(kubeconfig), *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (process.stdout and (url := process.stdout.readline().strip())):
                raise click.ClickException("`gpuslice ui` ended without an address")
            yield url
        finally:
            process.terminate()


def _first_view(page: "sync_api.Page", url: str, nodes: int) -> float:
    """The moment at which it was drawn."""
    page.goto(url, wait_until="commit")
    page.evaluate(_PAINTED)
    drawn = time.monotonic()
    whole = f"on {nodes:,} nodes" in page.inner_text("#summary") and not page.inner_text("#missing")
    if not (whole and page.locator(".card .slice").count()):
        raise click.ClickException("the first view was not of the whole cluster")
    return drawn


def _run(chromium: "sync_api.Browser", kubeconfig: pathlib.Path, nodes: int) -> tuple[float, float]:
    """Each page has a context of its own, and so nothing cached."""
    first, second = (chromium.new_page(viewport={"width": 1920, "height": 1080}) for _ in range(2))
    time.sleep(_SETTLE_SECONDS)
    began = time.monotonic()
    with serving(kubeconfig) as url:
        from_start = _first_view(first, url, nodes) - began
        first.close()
        began = time.monotonic()
        from_navigation = _first_view(second, url, nodes) - began
        second.close()
    return round(from_start, 2), round(from_navigation, 2)


@click.command(help=__doc__)
@click.option("--nodes", type=click.IntRange(min=10), default=1000)
@click.option("--pods", type=click.IntRange(min=100), default=10_000)
@click.option("--runs", type=click.IntRange(min=1), default=5)
def command(nodes: int, pods: int, runs: int) -> None:
    if problem := lacking():
        raise click.ClickException(problem)
    with browser() as chromium, view.large_cluster(nodes, pods) as local:
        starts, navigations = zip(
            *(_run(chromium, local.kubeconfig, nodes) for _ in range(runs)), strict=True
        )
        load = os.getloadavg()[0]
    click.echo(f"from the command's start: {starts}\nfrom navigation: {navigations}", err=True)
    result = {
        "benchmark": "page",
        "nodes": nodes,
        "pods": pods,
        "fromStartSeconds": statistics.median(starts),
        "slowestFromStartSeconds": max(starts),
        "fromNavigationSeconds": statistics.median(navigations),
        "slowestFromNavigationSeconds": max(navigations),
        "load": round(load, 1),
    }
    click.echo(json.dumps(result))
