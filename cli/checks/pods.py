"""Reads from a pod's status why it does not work."""

from cli.checks import facts

_LONGEST_MESSAGE = 400


def is_ready(pod: facts.Object) -> bool:
    conditions = pod.get("status", {}).get("conditions", ())
    return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)


def trouble(pod: facts.Object) -> str:
    status = pod.get("status", {})
    containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    for container in containers:
        if container.get("ready"):
            continue
        state = container.get("state", {})
        if ended := state.get("terminated") or container.get("lastState", {}).get("terminated"):
            # The message is the end of the log, and the last line of that is the error.
            last = ended.get("message", "").strip().rpartition("\n")[2][-_LONGEST_MESSAGE:]
            return f"{container['name']} exited with {ended['exitCode']}: {last or ended.get('reason', '')}"
        if waiting := state.get("waiting"):
            return f"{container['name']} waits: {waiting.get('message') or waiting.get('reason', '')}"
    for condition in status.get("conditions", ()):
        if condition["status"] != "True" and condition.get("message"):
            return str(condition["message"])
    return str(status.get("message") or f"it is {status.get('phase', 'Pending')}")


def unready(known: facts.Facts, component: str) -> list[facts.Finding]:
    """Warnings, since another replica may be serving."""
    return [
        facts.Finding(
            "warning",
            f"pod {name} is not ready: {trouble(pod)}",
            f"see {known.kubectl(f'describe pod {name}')} and its logs",
        )
        for pod in known.pods(component)
        for name in [pod["metadata"]["name"]]
        if not is_ready(pod)
    ]
