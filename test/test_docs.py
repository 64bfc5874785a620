"""The manual's links lead somewhere, and its lists keep up with the code."""

import re
from pathlib import Path

import pytest

from stridewise.passes.pipeline import PASSES

ROOT = Path(__file__).resolve().parents[1]
DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "examples" / "README.md", *DOCS]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    """The file and the anchor of each."""
    for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_resolves(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in relative_links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_path_in_the_checkout_exists(page):
    folders = "benchmarks|dialects|docs|examples|passes|python|scripts|test"
    paths = re.findall(rf"(?<![\w/.-])(?:{folders})/[\w/.-]*\w", page.read_text())
    # The simulator's page also cites files of other projects.
    ours = [path for path in paths if not (page.name == "simulator.md" and path.startswith("docs/"))]
    assert not [path for path in ours if not (ROOT / path).exists()]


def test_the_readme_links_to_every_page():
    assert set(DOCS) <= {file for file, _ in relative_links(ROOT / "README.md")}


def test_the_passes_are_listed_in_order():
    table = (ROOT / "docs" / "passes.md").read_text().split("\n\n")[2]
    assert re.findall(r"^\| `([a-z-]+)`", table, re.MULTILINE) == list(PASSES)
