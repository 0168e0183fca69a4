"""Every link in a Markdown file, and every page that the source names, leads somewhere."""

import re
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from pages import ROOT, anchors, links

FOLDERS = ("docs", "examples", "megatron_mome", "kernels", "data_pipeline", "checkpoints", "launch", "tests", ".ci")
STORED = ROOT / "tests/stored"  # Earlier releases wrote these files.
FILES = [
    path.relative_to(ROOT)
    for path in sorted([*ROOT.iterdir(), *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*"))])
    if path.is_file() and "__pycache__" not in path.parts and not path.is_relative_to(STORED)
]
PAGES = [path for path in FILES if path.suffix == ".md"]
# A page's name, and perhaps a section: after a #, or as in "docs/cluster.md, under Installing".
NAMED_PAGE = re.compile(r"(?<![\w/])(docs/[\w-]+\.md)(?:(?:#|, under )([\w-]+))?")

anchors_of = cache(anchors)


def leads_somewhere(target, anchor):
    return target.exists() and (not anchor or (target.suffix == ".md" and anchor in anchors_of(target)))


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for link in links(page):
        address = urlsplit(link)
        target = ROOT / page.parent / unquote(address.path or page.name)
        if not address.scheme and not leads_somewhere(target.resolve(), unquote(address.fragment)):
            broken.append(link)
    assert broken == []


def test_every_page_that_the_source_names_exists():
    named = [
        (str(path), page, section)
        for path in FILES
        if path.suffix != ".md"
        for page, section in NAMED_PAGE.findall((ROOT / path).read_text("utf-8", errors="replace"))
    ]
    assert named
    assert [(path, page) for path, page, section in named if not leads_somewhere(ROOT / page, section.lower())] == []


def test_the_readme_leads_to_every_page():
    linked = {Path(urlsplit(link).path) for link in links("README.md")}
    assert [str(page) for page in PAGES if page.parent.name == "docs" and page not in linked] == []
