"""Text that others wrote, made safe for one line of a terminal."""


def plain(text: str) -> str:
    """Line breaks and tabs become spaces, and any other control character is spelled out, as in `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in " ".join(text.split()))
