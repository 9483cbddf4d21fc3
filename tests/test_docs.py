"""Every relative link in the README, the changelog and docs/ leads to a file and a heading that exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]

CODE_BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
CODE_SPAN = re.compile(r"`[^`]*`")
HEADING = re.compile(r"^#+ (.+)$", re.MULTILINE)
LINK_TARGET = re.compile(r"\]\(([^)\s]+)\)")
URL = re.compile(r"[a-z]+:")


def text_outside_code_blocks(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """GitHub makes an anchor from a heading by dropping its punctuation and joining its words."""
    found = set()
    for heading in HEADING.findall(text_outside_code_blocks(page)):
        words = re.sub(r"[^\w\- ]", "", heading.lower())
        found.add(words.replace(" ", "-"))
    return found


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page
    if path:
        target = page.parent / path
    if not anchor:
        return target.exists()
    return target.is_file() and anchor in anchors(target)


def broken_links(page):
    prose = CODE_SPAN.sub("", text_outside_code_blocks(page))
    relative = [link for link in LINK_TARGET.findall(prose) if not URL.match(link)]
    return [link for link in relative if not resolves(link, page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    (tmp_path / "other.md").write_text("# `keepstep.loop`, in short\n\n```sh\n# a comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Top\n"
        "[good](#top) [`good`](other.md#keepsteploop-in-short) [remote](https://example.org) `code[0](x)`\n"
        "[bad](gone.md) [bad](#bottom) [bad](other.md#a-comment)\n"
    )
    assert broken_links(page) == ["gone.md", "#bottom", "other.md#a-comment"]
