"""Text that others wrote, made safe for one line of a terminal."""


def plain(text: str) -> str:
    """Line breaks and tabs become spaces, and any other control character is spelled out, as in `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1]
        for character in " ".join(text.split())
    )
