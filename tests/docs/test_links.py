"""Every link in the manual, and every page that the code or the chart names, exists."""

import re

import pytest

from tests.docs import pages

# Where a message or a comment may name a page.
SOURCES = (
    "agent",
    "bench",
    "certs",
    "cli",
    "deploy",
    "examples",
    "extender",
    "gpuslice",
    "policies",
    "webhook",
)


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, origin):
    path, _, anchor = link.partition("#")
    target = origin.parent / path if path else origin
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: str(page.relative_to(pages.ROOT)))
def test_links_and_anchors_exist(page):
    assert [link for link in links(page) if not leads_somewhere(link, page)] == []


def test_the_readme_lists_every_page():
    readme, *others = pages.PAGES
    listed = {pages.ROOT / link.partition("#")[0] for link in links(readme)}
    assert set(others) - listed == set()


def test_the_pages_that_code_names_exist():
    makefile = pages.ROOT / "Makefile"
    files = [makefile, *(path for folder in SOURCES for path in (pages.ROOT / folder).rglob("*"))]
    named = {
        (link, str(path.relative_to(pages.ROOT)))
        for path in files
        if path.is_file() and path.suffix != ".pyc"
        for link in re.findall(r"(?<![\w/])docs/[\w/.#-]*\w", path.read_text(errors="replace"))
    }
    assert named
    assert [(link, path) for link, path in named if not leads_somewhere(link, makefile)] == []


def test_the_files_that_the_contributors_page_names_exist():
    named = re.findall(r"`(\w+/[\w/.]*)`", prose(pages.ROOT / "docs/contributing.md"))
    assert named
    assert [path for path in named if not (pages.ROOT / path).exists()] == []
