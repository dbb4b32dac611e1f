"""The commands behind `make demo` and `make shell`."""

import argparse
import sys
import time

from deploy.local import cluster, demo, messages, shell


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m deploy.local", description="Run a local cluster.")
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("demo", help="run the examples and show what each container got").set_defaults(
        bare=False
    )
    run = actions.add_parser("shell", help="run a command, or a shell, against the cluster")
    run.add_argument("--bare", action="store_true", help="Kubernetes alone, without gpuslice")
    run.add_argument("command", nargs="?", default="")
    arguments = parser.parse_args()
    with shell.exiting_cleanly():
        options = cluster.Options(bare=arguments.bare)
        messages.say(f"starting Kubernetes {options.version}")
        began = time.monotonic()
        with cluster.running(options) as running:
            messages.say(f"ready in {time.monotonic() - began:.0f} s")
            try:
                if arguments.action == "shell":
                    return shell.run(arguments.command, running.shell_environment())
                demo.run(running)
                return 0
            finally:
                messages.say("stopping")


if __name__ == "__main__":
    sys.exit(main())
