"""Reads from a pod's status why it does not work."""

from cli.checks import facts

_LONGEST_MESSAGE = 400


def is_ready(pod: facts.Object) -> bool:
    conditions = pod.get("status", {}).get("conditions", ())
    return any((condition["type"], condition["status"]) == ("Ready", "True") for condition in conditions)


def trouble(pod: facts.Object) -> str:
    status = pod.get("status", {})
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        if container.get("ready"):
            continue
        name, state = container["name"], container.get("state", {})
        if ended := state.get("terminated") or container.get("lastState", {}).get("terminated"):
            return f"container {name} {describe_exit(ended)}"
        if waiting := state.get("waiting"):
            return f"container {name} is waiting: {waiting.get('message') or waiting.get('reason', '')}"
    for condition in status.get("conditions", ()):
        if condition["status"] != "True" and condition.get("message"):
            return str(condition["message"])
    return str(status.get("message") or f"it is {status.get('phase', 'Pending')}")


def describe_exit(terminated: facts.Object) -> str:
    """The kubelet's message is the end of the log, and the last line of that is the error."""
    last_line = terminated.get("message", "").strip().rpartition("\n")[2][-_LONGEST_MESSAGE:]
    return f"exited with status {terminated['exitCode']}: {last_line or terminated.get('reason', '')}"


def how_to_inspect(known: facts.Facts, name: str) -> str:
    return f"Run {known.kubectl(f'describe pod {name}')}, and read the pod's logs."


def unready(known: facts.Facts, component: str) -> list[facts.Finding]:
    """These are only warnings, since another replica may be serving."""
    troubles = {pod["metadata"]["name"]: trouble(pod) for pod in known.pods(component) if not is_ready(pod)}
    return [
        facts.warning(f"Pod {name} is not ready: {why}", how_to_inspect(known, name))
        for name, why in troubles.items()
    ]
