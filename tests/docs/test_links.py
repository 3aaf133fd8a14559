"""Every relative link in the README, the changelog and the docs leads to a file, and to a heading if it names one."""

import re
from collections import Counter
from functools import cache
from itertools import pairwise
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

from tests.support.processes import ROOT


@cache
def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def anchors_of(page):
    """The anchors that GitHub gives the page's headings."""
    seen = Counter()
    for opening, heading in pairwise(tokens_of(page)):
        if opening.type == "heading_open":
            text = "".join(each.content for each in heading.children)
            anchor = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


def broken_links(page):
    inline = (each for token in tokens_of(page) for each in token.children or ())
    for link in filter(None, (each.attrGet("href") or each.attrGet("src") for each in inline)):
        url = urlsplit(link)
        if not url.scheme:
            target = (page.parent / unquote(url.path)).resolve() if url.path else page
            if not target.exists() or (url.fragment and unquote(url.fragment) not in anchors_of(target)):
                yield link


def test_every_relative_link_resolves():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]

    broken = [f"{page.relative_to(ROOT)}: {link}" for page in pages for link in broken_links(page)]

    assert not broken, "\n".join(broken)


def test_a_missing_file_and_a_missing_heading_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `ctx.state`\n[a](#the-ctxstate) [b](page.md#state) [c](gone.md) [d](https://example.com)")

    assert list(broken_links(page)) == ["page.md#state", "gone.md"]
