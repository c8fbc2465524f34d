"""The console, in a real browser. The tests share one server, because the console changes no state."""

import os
import re
import shutil
import tomllib
from datetime import UTC, datetime
from urllib.parse import parse_qs, urlencode, urlsplit

import httpx2
import pytest
from playwright.sync_api import expect, sync_playwright

from feedloom import AsyncEngine, Engine, Event, Item
from feedloom.server import ServerSettings, create_app
from tests.helpers import NOW, make_ids, make_items, make_like_events
from tests.server.live_server import get_metric_value, run_server_process, serve_in_thread
from tests.servers import wait_until

BROWSER = shutil.which(os.environ.get("FEEDLOOM_TEST_BROWSER", "chromium"))
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
MARKUP = '<img src="x" onerror="document.title = 1"><b>bold</b>, #1&limit=2%'
HOME = {"nominators": {"fresh": {}, "trending": {"weight": 0.1}}, "ranker": {"kind": "merged"}}
FRESH = {"nominators": {"fresh": {}}, "ranker": {"kind": "merged"}}
CONFIG = {
    "events": {"like": 3, "rare": 0},
    "surfaces": {
        "home": HOME,
        "trial": FRESH | {"variants": {"only": {"candidates": 9}}},
        "split": FRESH | {"variants": {"old": {}, "new": {}, "same": {}}},
    },
}
LOCATIONS = {"bob": (38.7, -9.1), "di": (43.6, -79.4)}
API_KEY = "0123456789abcdef"
PHONE_VIEWPORT = {"width": 390, "height": 800}


@pytest.fixture(scope="module")
def browser():
    if BROWSER is None:
        pytest.skip("chromium is not on the PATH")
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER, args=OFFLINE_FLAGS)


@pytest.fixture
def open_page(browser):
    """Return a function that opens a URL. Teardown asserts no page errors and no cross-origin requests."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    context.set_default_timeout(20_000)
    page = context.new_page()
    errors = []

    def open_page(url, fragment=""):
        page.on("request", lambda request: request.url.startswith(url) or errors.append(request.url))
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        page.goto(f"{url}/#{fragment}")
        return page

    yield open_page
    context.close()
    assert errors == []


@pytest.fixture(scope="module")
def engine(shared_server):
    shared_server.client.flushall()
    with Engine(shared_server.url, config=CONFIG, clock=lambda: NOW) as engine:
        engine.add_items(make_items(30, author=lambda index: f"a{index}", title=lambda index: f"Post {index}"))
        engine.add_items([Item("q", "quinn", NOW - 3000, title="Why I love quilting")])
        engine.add_items([Item(MARKUP, MARKUP, NOW - 4000, title=MARKUP)])
        engine.add_baskets({"b1": ["p3", "p4"], "b2": [MARKUP, "p5"]})
        engine.record(make_like_events("cy", "p29"))
        engine.follow_many([("di", "a7"), ("dina", "a8"), (MARKUP, MARKUP)])
        engine.feed("reader", limit=3)
        yield engine


@pytest.fixture(scope="module")
def url(engine, shared_server):
    with serve_console(shared_server) as url:
        yield url


@pytest.fixture(scope="module")
def experiment(engine):
    """Serve one item to 40 users of "new", 10 of "old" and 10 of "same". Of them, 36, 1 and 1 have a "rare" event."""
    user_counts = {"old": 10, "new": 40, "same": 10}
    event_counts = {"old": 1, "new": 36, "same": 1}
    for user in make_ids(range(1000), "u"):
        variant = engine.feed(user, "split", peek=True).variant
        if user_counts[variant]:
            (item,) = engine.feed(user, "split", limit=1).ids
            if user_counts[variant] <= event_counts[variant]:
                engine.record([Event(user, item, "rare")])
            user_counts[variant] -= 1
        if not any(user_counts.values()):
            break
    return engine.get_report("split")


def serve_console(server, **settings):
    engine = AsyncEngine(server.url, config=CONFIG, clock=lambda: NOW)
    return serve_in_thread(create_app(ServerSettings(server.url, build_every=None, **settings), engine, LOCATIONS))


def enter_text(page, label, text):
    page.get_by_label(label).fill(text)
    page.get_by_label(label).press("Enter")


def explain_item(page, query):
    enter_text(page, "Search items", query)
    return page.locator("#answer")


def wait_until_idle(page):
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")


def copy_toml(page):
    page.get_by_role("button", name="Copy").click()
    expect(page.locator("#copy")).to_have_text("Copied")
    return tomllib.loads(page.evaluate("navigator.clipboard.readText()"))


def assert_fits_phone(page):
    page.set_viewport_size(PHONE_VIEWPORT)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE_VIEWPORT["width"]


def test_slider_updates_page_and_toml_without_recording_exposure(open_page, url, shared_server):
    page = open_page(url, "user=bob")
    expect(page.locator("#entries .id")).to_have_text(make_ids(range(10)))
    expect(page.locator("#entries li").first).to_contain_text("Post 0p0 by a0 · Newfresh")
    expect(page.locator("#funnel b")).to_have_text(["", "32", "1", "32", "32", "32", "10"])
    expect(explain_item(page, "p29")).to_contain_text("rerank: limit")

    page.get_by_role("slider", name="trending").fill("2")
    expect(page.locator("#entries .id")).to_have_text(make_ids([29, *range(9)]))
    expect(page.locator("#answer")).to_contain_text("p29: at position 1 of 10.")
    copied = copy_toml(page)

    page.get_by_role("button", name="Reset").click()
    expect(page.locator("#entries .id")).to_have_text(make_ids(range(10)))
    expect(page.get_by_role("slider", name="trending")).to_have_value("0.1")
    with Engine(shared_server.url, config=CONFIG | copied, clock=lambda: NOW) as engine:
        assert engine.feed("bob", limit=10, peek=True).ids == make_ids([29, *range(9)])


def test_items_are_found_by_title_author_or_id_and_explained_on_click(open_page, url):
    page = open_page(url)
    expect(explain_item(page, "  Why I love quilting ")).to_contain_text("q: it ranks 31 of 32")
    expect(explain_item(page, " p2 ")).to_contain_text("p2: at position 3")
    page.get_by_label("Search items").fill("QUINN")
    expect(page.locator("#matches .id")).to_have_text(["q"])
    page.locator("#matches").get_by_role("button", name="Why I love quilting").click()
    expect(page.locator("#answer")).to_contain_text("q: it ranks")
    page.locator("#entries").get_by_role("button", name="Post 4").click()
    expect(page.locator("#answer")).to_contain_text("p4: at position 5")
    expect(explain_item(page, "post")).to_be_empty()
    expect(page.locator("#matches")).to_contain_text("More items match")
    explain_item(page, "zebra")
    expect(page.locator("#matches")).to_have_text("No title, author or id matches zebra.")


def test_users_are_found_by_id_and_pasted_spaces_are_trimmed(open_page, url):
    page = open_page(url, "surface=following")
    page.get_by_label("User").fill(" DI")
    expect(page.locator("#users option")).to_have_text(["di", "dina"])
    enter_text(page, "User", " dina ")
    expect(page.locator("#entries .id")).to_have_text(["p8"])


def test_weights_survive_a_change_of_user_or_surface_and_a_reload(open_page, url):
    page = open_page(url, "user=bob")
    page.get_by_role("slider", name="trending").fill("2")
    enter_text(page, "User", "di")
    page.get_by_label("Surface").select_option("trial")
    expect(page.locator("#notes")).to_have_text("This user is in the variant only.")
    page.get_by_label("Surface").select_option("home")
    expect(page).to_have_url(re.compile(r"#user=di&surface=home.*&weight\.trending=2$"))
    page.reload()
    expect(page.get_by_role("slider", name="trending")).to_have_value("2")
    expect(page.locator("#entries .id")).to_have_text(make_ids([29, *range(9)]))
    open_page(url, "surface=trial&weight.trending=2&weight.fresh=7")
    expect(page.locator("#notes")).to_contain_text("are ignored: trending.")
    expect(page.get_by_role("slider", name="fresh")).to_have_value("7")


def test_copy_is_disabled_until_the_toml_has_the_current_weights(open_page, url):
    page = open_page(url)
    wait_until_idle(page)
    enter_text(page, "Location", "abc")
    page.get_by_role("slider", name="trending").fill("2")
    expect(page.get_by_role("alert")).to_contain_text("Give the location as a latitude and a longitude")
    wait_until_idle(page)
    expect(page.locator("#copy")).to_be_disabled()
    enter_text(page, "Location", "91, 0")
    expect(page.get_by_role("alert")).to_contain_text("lat must be between -90 and 90")
    expect(page.locator("#copy")).to_be_disabled()
    enter_text(page, "Location", "")
    assert copy_toml(page)["surfaces"]["home"]["nominators"]["trending"] == {"weight": 2}


def test_location_belongs_to_the_selected_user(open_page, url):
    page = open_page(url)
    location = page.get_by_label("Location")
    expect(location).to_have_value("38.7, -9.1")
    for user, expected in [("cy", ""), ("di", "43.6, -79.4"), ("", "")]:
        enter_text(page, "User", user)
        expect(location).to_have_value(expected)
    for fragment, expected in [("user=di", "43.6, -79.4"), ("user=cy", ""), ("user=di&location=1,2", "1,2")]:
        wait_until_idle(page)
        page.goto(f"{url}/#{fragment}")
        expect(location).to_have_value(expected)


def test_change_indicators_compare_requests_that_differ_only_in_weights(open_page, url):
    page = open_page(url, "user=bob&limit=3&weight.trending=2")
    change_indicators = page.locator("#entries .position small")
    expect(change_indicators).to_have_text(["new", "▼1", "▼1"])
    enter_text(page, "User", "cy")  # who has acted on the only trending item
    enter_text(page, "Size", "5")
    expect(change_indicators).to_have_text([""] * 5)


@pytest.mark.parametrize("surface", ["related", "cart"])
def test_item_surfaces_ask_for_a_context_item_and_name_an_unknown_one(open_page, url, surface):
    page = open_page(url, f"user=cy&surface={surface}")
    expect(page.locator("#notes")).to_contain_text("This surface needs a context item.")
    expect(page.locator("#entries li")).to_have_count(0)
    enter_text(page, "Context items", "missing")
    expect(page.locator("#notes")).to_contain_text("Not in the catalogue: missing.This surface needs a context item.")
    expect(page.locator("#entries li")).to_have_count(0)
    page.get_by_label("Search items").fill("a3")
    page.get_by_role("button", name="+ context").click()
    expect(page.locator("#notes")).to_have_text("Not in the catalogue: missing.Context: Post 3.")
    expect(page.locator("#entries .id").first).to_have_text("p4")


def test_funnel_lists_what_exposure_removed(open_page, url):
    page = open_page(url, "user=reader")
    page.get_by_text("Exposure removed 3 candidates").click()
    expect(page.locator("#exposed-items .id")).to_have_text(make_ids(range(3)))
    page.locator("#exposed-items").get_by_role("button", name="Post 1").click()
    expect(page.locator("#answer")).to_contain_text("exposure: seen")


def test_following_shows_times_and_nearby_asks_for_a_location(open_page, url):
    page = open_page(url, "user=dina&surface=following&why=p8")
    created = datetime.fromtimestamp(NOW - 9 * 60, UTC)
    expect(page.locator("#entries .score")).to_have_text([f"{created:%Y-%m-%d %H:%M} UTC"])
    expect(page.locator("#answer")).to_contain_text("p8: at position 1 of 1.")
    expect(page.locator("#preview")).not_to_contain_text(re.compile(r"\d{9}"))
    page.get_by_label("Surface").select_option("nearby")
    expect(page.locator("#notes")).to_contain_text("This surface needs a location.")
    enter_text(page, "Location", "1, 2")
    expect(page.locator("#notes")).to_contain_text("The page is empty.")


def test_markup_stays_text_in_the_page_and_the_url(open_page, url):
    page = open_page(url, urlencode({"user": MARKUP, "surface": "cart"}))
    expect(page.get_by_label("User")).to_have_value(MARKUP)
    explain_item(page, MARKUP)
    expect(page.locator("#matches bdi")).to_have_text([MARKUP] * 3)
    page.get_by_role("button", name="+ context").click()
    expect(page.locator("#notes")).to_have_text(f"Context: {MARKUP}.")
    wait_until_idle(page)
    parameters = parse_qs(urlsplit(page.url).fragment)
    assert (parameters["user"], parameters["why"], parameters["limit"]) == ([MARKUP], [MARKUP], ["10"])
    page.reload()
    expect(page.locator("#entries .id").first).to_have_text("p5")
    expect(page.locator("#answer")).to_contain_text(MARKUP)
    assert_fits_phone(page)
    open_page(url, urlencode({"user": "cy", "limit": 40}))
    expect(page.locator("#entries li").last.locator("bdi")).to_have_text([MARKUP] * 3)
    expect(page.locator("img")).to_have_count(0)
    assert page.title() == "feedloom console"


def test_report_charts_rates_intervals_significance_and_mismatch(open_page, url, experiment):
    page = open_page(url, "surface=split")
    page.get_by_role("tab", name="Report").click()
    expect(page.locator(".chart h2")).to_have_text(["CTR", "rare rate"])
    expect(page.get_by_role("alert")).to_contain_text("Sample ratio mismatch")
    chart = page.locator(".chart").last
    expect(chart.locator(".rate > span:first-child")).to_have_text(["old control", "new", "same"])
    expect(chart.locator(".value b")).to_have_text(["10%", "90%", "10%"])
    expect(chart.locator(".comparison b")).to_have_text(["Significantly higher", "Not significant"])
    expect(chart.locator(".axis text").last).to_have_text("100%")
    interval = chart.locator(".interval").nth(1)
    bounds = [float(interval.get_attribute(name).removesuffix("%")) / 100 for name in ("x1", "x2")]
    assert bounds == pytest.approx(experiment.rows["new"].event_rate_intervals["rare"])
    assert_fits_phone(page)
    assert chart.get_by_role("img").first.bounding_box()["width"] > 300

    for grouping, label in [("source", "fresh"), ("position", "Position 1")]:
        page.get_by_label("Group by").select_option(grouping)
        expect(chart.locator(".rate > span:first-child")).to_have_text([label])
        expect(chart.locator(".value b")).to_have_text(["63.3%"])
    wait_until_idle(page)
    page.reload()
    expect(page.locator("#report td")).to_have_text(["Position 1", "60", "60", "0"])


def test_empty_report_says_how_to_fill_it(open_page, url):
    page = open_page(url, "tab=report&surface=nearby")
    expect(page.locator("#report")).to_contain_text("No pages of nearby to reportServe pages to users")
    open_page(url, "tab=report&surface=home&start=2100-01-01T00:00")
    expect(page.locator("#report")).to_contain_text("Widen the period")
    open_page(url, "tab=report&surface=hom")
    expect(page.get_by_role("alert")).to_contain_text("there is no surface 'hom'")


def test_console_requires_configured_api_key(open_page, engine, shared_server):
    with serve_console(shared_server, api_keys=[API_KEY]) as url:
        page = open_page(url)
        expect(page.get_by_role("alert")).to_have_text("This server needs its API key.")
        enter_text(page, "API key", API_KEY)
        expect(page.locator("#entries li")).to_have_count(10)
        wait_until_idle(page)
        assert API_KEY not in page.url


def test_demo_has_interests_baskets_learned_values_and_a_report(open_page):
    """Set FEEDLOOM_SCREENSHOT to a path to save a screenshot, such as docs/console.png."""
    with run_server_process("demo", "--serve") as (_, url):
        with httpx2.Client(base_url=url, trust_env=False) as client:  # a build would change the page during the test
            wait_until(lambda: get_metric_value(client, "builds_total", outcome="built"), seconds=120)
        page = open_page(url)

        def assert_has_nominations(*names):
            for name in names:
                row = page.locator(".stage", has=page.get_by_title(f"nominator:{name}", exact=True))
                expect(row.locator("b")).to_have_text(re.compile(r"^[1-9]"))

        expect(page.locator("#entries li")).to_have_count(10)
        expect(page.locator("#notes")).to_be_empty()
        assert_has_nominations("interests", "cache")
        expect(page.locator("#learned-sources .coefficient").first).to_have_text(re.compile(r"^\w+\+\d\.\d\d$"))
        first_item_id = page.locator("#entries .id").first.inner_text()
        entries_before = page.locator("#entries").inner_text()
        page.get_by_role("slider", name="geohash").fill("3")
        page.get_by_role("slider", name="interests", exact=True).fill("0.25")
        expect(page.locator("#toml")).to_contain_text(re.compile(r"\binterests = .*weight = 0\.25"))
        wait_until_idle(page)
        assert page.locator("#entries").inner_text() != entries_before
        served_ids = page.locator("#entries .id").all_inner_texts()
        enter_text(page, "Size", "20")
        expect(page.locator("#entries li")).to_have_count(20)
        unserved_ids = set(page.locator("#entries .id").all_inner_texts()) - set(served_ids)
        enter_text(page, "Size", "10")
        expect(page.locator("#entries .id")).to_have_text(served_ids)
        expect(explain_item(page, min(unserved_ids))).to_contain_text("rerank")
        if path := os.environ.get("FEEDLOOM_SCREENSHOT"):
            page.set_viewport_size({"width": 1440, "height": 1000})
            page.evaluate("scrollTo(0, 0)")
            page.screenshot(path=path)
        assert_fits_phone(page)

        open_page(url, f"surface=related&items={first_item_id}")
        assert_has_nominations("bought_together", "cart")
        open_page(url, "tab=report&by=position")
        expect(page.locator(".chart h2")).to_have_text(["CTR", "like rate", "view rate"])
        expect(page.locator(".chart").first.get_by_role("img")).to_have_count(10)
