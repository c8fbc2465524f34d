"""The microblog example in a real browser, on a real Redis."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from examples.microblog.app import create_app
from tests.server.live_server import serve_in_thread

pytestmark = pytest.mark.servers
BROWSER_PATH = shutil.which(os.environ.get("FEEDLOOM_TEST_BROWSER", "chromium"))
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
def page(server):
    """The application's page, which must raise no error and show no alert."""
    if BROWSER_PATH is None:
        pytest.skip("chromium is not on the PATH")
    expect.set_options(timeout=60_000)
    errors = []
    with serve_in_thread(create_app(server.url)) as url, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER_PATH, args=OFFLINE_FLAGS).new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        page.goto(url)
        yield page
    assert errors == []


def wait_for_feed(page):
    expect(page.get_by_role("status")).to_have_text("No more posts.")


def sign_in(page, user):
    page.get_by_label("Your name").fill(user)
    page.get_by_label("Your name").blur()
    wait_for_feed(page)


def select_feed(page, surface):
    page.get_by_label("Feed").select_option(surface)
    wait_for_feed(page)


def submit_post_twice(page, text):
    """Submit the form twice before either response arrives, as a double click does on a slow network."""
    page.get_by_label("New post").fill(text)
    page.get_by_role("button", name="Post").evaluate("button => { button.click(); button.click(); }")
    expect(page.get_by_label("New post")).to_have_value("")


def test_a_double_click_creates_one_post_that_its_author_can_delete(page):
    sign_in(page, "ann")
    submit_post_twice(page, "<i>Rye</i> bread")
    expect(page.locator("article p")).to_have_text(["<i>Rye</i> bread"])
    page.reload()
    select_feed(page, "following")
    expect(page.locator("article p")).to_have_text(["<i>Rye</i> bread"])
    page.get_by_role("button", name="Delete").click()
    expect(page.locator("article")).to_have_count(0)
    page.reload()
    wait_for_feed(page)
    expect(page.locator("article")).to_have_count(0)


def test_like_and_follow_keep_their_state_after_a_feed_change_and_a_reload(page):
    def assert_buttons_pressed():
        expect(page.get_by_role("button", name="Follow", pressed=True)).to_have_count(2)
        expect(page.get_by_role("button", name="Like", pressed=True)).to_have_count(1)
        expect(liked_post.get_by_role("button", name="Like", pressed=True)).to_have_count(1)

    sign_in(page, "ann")
    submit_post_twice(page, "Rye bread")
    submit_post_twice(page, "Sourdough")
    sign_in(page, "bob")
    expect(page.locator("article")).to_have_count(2)
    expect(page.get_by_role("button", name="Delete")).to_have_count(0)
    liked_post = page.locator("article", has_text="Sourdough")
    liked_post.get_by_role("button", name="Like").click()
    liked_post.get_by_role("button", name="Follow").click()
    assert_buttons_pressed()
    select_feed(page, "following")
    assert_buttons_pressed()
    page.reload()
    assert_buttons_pressed()
