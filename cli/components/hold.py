"""`gpuslice hold`"""

import signal

import click


@click.command("hold", hidden=True)
def command() -> None:
    """Do nothing until told to stop. It is what an attach pod runs."""
    stopping = {signal.SIGTERM, signal.SIGINT}
    signal.pthread_sigmask(signal.SIG_BLOCK, stopping)
    signal.sigwait(stopping)
