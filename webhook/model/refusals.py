"""The error with which any step of admission refuses a pod."""

from gpuslice import errors
from gpuslice.text import spelling


class Refusal(errors.UserError):
    """Its text reaches the user at `kubectl apply`, so it names the place, the value and the fix."""


def of_annotation(name: str, value: str, problem: str) -> Refusal:
    return Refusal(f"annotation {name}: {spelling.quote(value)} {problem}")
