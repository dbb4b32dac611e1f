"""Runs `nodes`, `pods` or `top`: reads the cluster, once or for good, and prints."""

import contextlib
import gc
import sys
import time
from collections.abc import Callable, Sequence

import click

from cli.cluster import connect, live, model
from cli.get import filters, flags, writer
from cli.printers import text
from gpuslice.k8s import kube

Choose = Callable[[model.Overview, filters.Wanted], filters.Choice]

_PAUSE_SECONDS = 0.5  # between two showings, in which changes gather
_TICK_SECONDS = 2.0  # ages go on, and a terminal may be resized


def nodes(choose: Choose, names: Sequence[str], asked: flags.Asked) -> None:
    _show(choose, "node", names, asked, live.Scope(node_labels=asked.selector), _namespace(asked))


def pods(choose: Choose, names: Sequence[str], asked: flags.Asked) -> None:
    own = _namespace(asked)
    _show(choose, "pod", names, asked, live.Scope("" if asked.all_namespaces else own, asked.selector), own)


def _namespace(asked: flags.Asked) -> str:
    return connect.namespace(asked.namespace, asked.kubeconfig, asked.context)


def _show(
    choose: Choose, kind: str, names: Sequence[str], asked: flags.Asked, scope: live.Scope, own: str
) -> None:
    wanted = filters.Wanted(names, scope.namespace, bool(asked.selector))
    where = f" in {text.plain(scope.namespace)} namespace" if scope.namespace else ""
    printer = writer.Printer(
        asked.output,
        headers=not asked.no_headers,
        namespaces=not scope.namespace,
        watch=asked.watch,
        empty=f"No resources found{where}.",
    )
    api = kube.connect(asked.kubeconfig, asked.context)
    view = live.Live(api, asked.gpuslice_namespace, own, scope)

    def show_first() -> None:
        view.raise_failure()
        overview = view.overview()
        choice = choose(overview, wanted)
        shown = printer.show(choice, overview.missing)
        if not choice.known and (choice.absent or not shown):
            raise click.ClickException(f"the {kind}s cannot be shown without that right")
        for name in choice.absent:
            click.echo(f'Error (NotFound): no GPU {kind} "{text.plain(name)}"{where}', err=True)
        if choice.absent:
            sys.exit(1)

    if not asked.watch:
        gc.disable()  # it would walk a large cluster's objects over and over, and find no cycle
        try:
            view.read()
            show_first()
        finally:
            gc.freeze()  # or the collection at exit would do so after all
            gc.enable()
        return
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        stack.callback(view.start().stop)
        view.ready.wait()
        version = view.version
        show_first()
        while True:
            time.sleep(_PAUSE_SECONDS)
            version = view.wait(version, _TICK_SECONDS)
            overview = view.overview()
            printer.show(choose(overview, wanted), overview.missing)
