"""How any step of admission says no."""


class Refusal(Exception):
    """Its text reaches the user at `kubectl apply`, so it names the place, the value and the fix."""
