"""`gpuslice ui`"""

import contextlib
import functools
import gc
import pathlib
import sys
import threading
from typing import TYPE_CHECKING

import click

from cli.cluster import connect

if TYPE_CHECKING:
    from gpuslice.k8s import kube

_ALLOCATIONS_PER_COLLECTION = 200_000  # a large cluster is many objects and no cycle


@click.command("ui")
@click.option(
    "--namespace",
    "-n",
    metavar="NS",
    help="Whose pods to show if you may not list all. Without it: the context's.",
)
@connect.cluster_options
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="On 127.0.0.1; 0 takes a free one.")
@click.option("--no-browser", is_flag=True, help="Only print the address.")
def command(
    namespace: str | None,
    kubeconfig: pathlib.Path | None,
    context: str | None,
    gpuslice_namespace: str,
    port: int,
    no_browser: bool,
) -> None:
    """Show cards, their pods and waiting pods in a browser.

    The page is live and read-only. It is served on loopback, with your credentials, until Ctrl-C.
    """
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    import webbrowser

    from cli.cluster import page_view
    from cli.page import feed, server
    from gpuslice.k8s import kube

    api = kube.connect(kubeconfig, context)
    view = page_view.PageView(api, gpuslice_namespace, connect.namespace(namespace, kubeconfig, context))
    ask = functools.partial(why, api, gpuslice_namespace)
    with server.Server(port, feed.Feed(view), ask) as serving, contextlib.suppress(KeyboardInterrupt):
        view.start()
        try:
            click.echo(serving.url)
            if sys.stdout.isatty():
                click.echo("Press Ctrl-C to stop.", err=True)
                if not no_browser:  # in a thread, as some browsers return only when they are closed
                    threading.Thread(target=webbrowser.open, args=[serving.url], daemon=True).start()
            serving.serve_forever()
        finally:
            view.stop()


def why(api: "kube.Client", gpuslice_namespace: str, namespace: str, pod: str) -> object:
    """What `gpuslice why -o json` prints. Its code is loaded late, so as not to delay the first view."""
    from cli.diagnose import answers, facts

    return answers.answer(facts.gather(api, namespace, pod, gpuslice_namespace))
