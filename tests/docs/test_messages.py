"""The users' page of messages quotes what gpuslice really says."""

import ast
import re

from gpuslice.api import reasons
from tests.docs import pages

PACKAGES = ("agent", "cli", "extender", "gpuslice", "policies", "webhook")
PAGE = (pages.DOCS / "users" / "messages.md").read_text()
ROWS = [line.strip("| ").split(" | ") for line in PAGE.splitlines() if line.startswith("| `")]


def strings(node):
    """The strings below a node, without docstrings, and with `…` for each value of an f-string."""
    if isinstance(node, ast.Constant):
        yield str(node.value)
    elif isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
    if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from strings(child)


def texts_of_the_product():
    """The strings of the source, and the lines of the chart, which holds the admission policies."""
    for package in PACKAGES:
        for path in (pages.ROOT / package).rglob("*.py"):
            yield from strings(ast.parse(path.read_text()))
    for path in (pages.ROOT / "deploy" / "chart" / "templates").iterdir():
        yield from path.read_text().splitlines()


def test_every_quoted_message_is_one_string_of_the_product():
    texts = "\n".join(texts_of_the_product())
    quoted = [message for row in ROWS for message in re.findall(r"`([^`]+)`", row[0])]
    patterns = {message: ".*".join(map(re.escape, message.strip("… ").split("…"))) for message in quoted}
    assert quoted
    assert [message for message, pattern in patterns.items() if not re.search(pattern, texts)] == []


def test_every_reason_for_waiting_is_explained_with_its_code():
    explained = {(row[0].strip("`"), row[-1].strip("`")) for row in ROWS}
    assert {(reason.value, reason.code) for reason in reasons.Reason} - explained == set()
