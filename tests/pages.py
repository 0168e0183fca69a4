"""Ways to read the manual's pages, so that tests run what the pages say."""

import re
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]


def parsed(page):
    """Return the Markdown tokens of a page, which is named from the repository's root."""
    return MarkdownIt().enable("table").parse((ROOT / page).read_text("utf-8"))


def code_blocks(page, section=None):
    """Yield the language and the text of each fenced block, of the whole page or of one `## section`."""
    tokens, current_section = parsed(page), None
    for index, token in enumerate(tokens):
        if token.type == "heading_open" and token.tag == "h2":
            current_section = tokens[index + 1].content
        elif token.type == "fence" and section in (None, current_section):
            yield token.info.strip(), token.content


def python_blocks(page, section=None):
    return [code for language, code in code_blocks(page, section) if language == "python"]


def anchors(page):
    """Return the anchors that GitHub gives to a page's headings."""
    tokens, found = parsed(page), []
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            words = (child.content for child in tokens[index + 1].children if child.type in ("text", "code_inline"))
            found.append(re.sub(r"[^\w\- ]", "", "".join(words).lower()).replace(" ", "-"))
    repeats = [found[:index].count(anchor) for index, anchor in enumerate(found)]
    return {f"{anchor}-{repeat}" if repeat else anchor for anchor, repeat in zip(found, repeats, strict=True)}


def links(page):
    """Return the address of every link and picture in a page, also of those that are written in HTML."""
    found = []
    for token in parsed(page):
        for part in token.children or [token]:
            if part.type in ("link_open", "image"):
                found.append(part.attrs.get("href") or part.attrs["src"])
            elif part.type in ("html_block", "html_inline"):
                found += re.findall(r'(?:href|src)="([^"]*)"', part.content)
    return found
