"""The manual's examples run: each page's Python blocks in order, beside the configuration that precedes them."""

import re
import sys
import types
from pathlib import Path

import pytest

from feedloom.components import registry
from feedloom.components.registry import _registry
from feedloom.engine.compiled_config import compile_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^```(python|toml)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def parametrize_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@parametrize_pages([page for page in PAGES if CODE_BLOCK.search(page.read_text(encoding="utf-8"))])
def test_examples_run(page, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_registry", dict(_registry))
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
    text = page.read_text(encoding="utf-8")
    for block in CODE_BLOCK.finditer(text):
        if block[1] == "toml":
            Path("feed.toml").write_text(block[2], encoding="utf-8")
            compile_config("feed.toml")
        else:
            padding = "\n" * text.count("\n", 0, block.start(2))  # so that a traceback gives the page's line
            source = padding + block[2].replace("redis://localhost:6379/0", server.url)
            exec(compile(source, page, "exec"), vars(module))


@parametrize_pages(PAGES)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings], anchor


def test_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in readme] == []


@pytest.mark.parametrize(
    ("term", "page_name"),
    [
        ("A/B test", "experiments.md"),
        ("candidate generation", "nominators.md"),
        ("cold start", "nominators.md"),
        ("deduplication", "filtering.md"),
        ("GDPR", "privacy.md"),
        ("idempotency", "engine.md"),
        ("moderation", "filtering.md"),
        ("pagination", "engine.md"),
        ("retrieval", "nominators.md"),
    ],
)
def test_search_for_a_standard_term_finds_its_page(term, page_name):
    assert term.lower() in (ROOT / "docs" / page_name).read_text(encoding="utf-8").lower()
