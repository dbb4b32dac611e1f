"""Reads the manual: its pages, and the commands that they show with their output."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
WALKTHROUGH = DOCS / "walkthrough.md"


def commands(page):
    """(command, output) for each line of a `console` block that starts with a prompt."""
    found = []
    for block in re.findall(r"^```console\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            command, _, output = step.partition("\n")
            found.append((command, output))
    return found


def comparable(output):
    """The words of an output, since pages wrap long lines, without the ages and device numbers that vary."""
    output = re.sub(r"(?<=  )(\d+m)?\d+[sm](?=  |$)", "AGE", output, flags=re.MULTILINE)
    output = re.sub(r"/dev/nvidia\d+", "/dev/nvidiaN", output)
    output = re.sub(r"(?<=deleted) from \S+ namespace", "", output)  # kubectl adds this from 1.34.
    return " ".join(output.split())
