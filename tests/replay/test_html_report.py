import os
import shutil
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from playwright.sync_api import sync_playwright

from feedloom.replay import as_html

BROWSER = shutil.which(os.environ.get("FEEDLOOM_TEST_BROWSER", "chromium"))
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
MARKUP = '<img src="x" onerror="alert(1)"></style>&amp;'


class ParsedHtml(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags = set()
        self.attributes = set()
        self.texts = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


def test_html_is_self_contained_and_escapes_names(report):
    named = replace(report.results[0], name=MARKUP)
    html = as_html(
        replace(report, results=[named, *report.results[1:]], comparisons=[], notes=[MARKUP], surface=MARKUP)
    )
    page = ParsedHtml(html)
    assert not page.tags & {"script", "img", "link", "iframe"}
    assert not page.attributes & {"src", "href", "onerror"}
    assert "url(" not in html and "@import" not in html
    assert {MARKUP, f"{named.ndcg:.4f}", "On the page", "item_similarity"} <= set(page.texts)


def test_headline_quotes_the_metric_that_ranks_the_results(report):
    results = [
        replace(report.results[0], name="more hits", ndcg=0.3, hit_rate=0.9),
        replace(report.results[0], name="better order", ndcg=0.4, hit_rate=0.5),
    ]
    html = as_html(replace(report, results=results, comparisons=[]))
    assert '<p id="headline"><b>better order</b> has the highest NDCG@10: 0.400.</p>' in html


@pytest.mark.skipif(BROWSER is None, reason="chromium is not on the PATH")
def test_every_table_cell_is_visible_without_horizontal_scrolling(report):
    long_name = "configurations/" + "experiment_" * 6 + "/feed.toml"
    results = [replace(report.results[0], name=long_name), *report.results]
    comparisons = [replace(report.comparisons[0], against=long_name), *report.comparisons]
    html = as_html(replace(report, results=results, comparisons=comparisons))
    find_overflowing = "elements => elements.filter(e => e.scrollWidth > e.clientWidth).map(e => e.innerText)"
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER, args=OFFLINE_FLAGS).new_page()
        page.set_content(html)
        for width in (320, 390, 768, 900, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.locator("html, .table-container, td").evaluate_all(find_overflowing) == [], width
            assert page.locator("td:not(:empty):visible").count() == page.locator("td:not(:empty)").count() > 50
        page.set_viewport_size({"width": 390, "height": 800})
        hit_rate_cell = page.locator("td").nth(3)
        assert hit_rate_cell.evaluate("cell => getComputedStyle(cell, '::before').content") == '"Hit rate"'
