import re
from itertools import pairwise
from urllib.parse import urlsplit

import pytest

from support import manual


def links(page):
    for token in manual.tokens(page):
        for child in token.children or ():
            if child.type == "link_open" and not (link := urlsplit(child.attrs["href"])).scheme:
                yield ((manual.ROOT / page).parent / link.path if link.path else manual.ROOT / page).resolve(), link


def anchors(path):
    tokens = manual.tokens(path)
    titles = (text.content for start, text in pairwise(tokens) if start.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", manual.PAGES)
def test_links_lead_somewhere(page):
    for target, link in links(page):
        assert target.exists(), link.geturl()
        assert not link.fragment or link.fragment in anchors(target), link.geturl()


def test_the_readme_lists_every_page():
    listed = {target for target, _ in links("README.md")}
    assert [page for page in manual.PAGES if page.startswith("docs/") and manual.ROOT / page not in listed] == []


@pytest.mark.parametrize("page", manual.PAGES)
def test_the_source_files_that_a_page_names_exist(page):
    sources = [path.as_posix() for top in ("src", "tests", "benchmarks") for path in (manual.ROOT / top).rglob("*.py")]
    for name in re.findall(r"`(\w[\w/]*/\w+\.py)`", (manual.ROOT / page).read_text()):
        assert any(source.endswith(f"/{name}") for source in sources), name
