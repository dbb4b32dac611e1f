"""`gpuslice ui`"""

import contextlib
import gc
import pathlib
import sys
import threading

import click

from cli.cluster import connect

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

    from cli.cluster import live
    from cli.page import feed, server
    from gpuslice.k8s import kube

    api = kube.connect(kubeconfig, context)
    view = live.Live(api, gpuslice_namespace, connect.namespace(namespace, kubeconfig, context))
    with server.Server(port, feed.Feed(view)) as serving, contextlib.suppress(KeyboardInterrupt):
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
