from contextlib import ExitStack

import pytest
from fastapi.testclient import TestClient

from feedloom import AsyncEngine
from feedloom.server import ServerSettings, create_app
from tests.helpers import NOW


class ApiClient(TestClient):
    def post_ok(self, path, body):
        """POST `body` to `/v1/{path}`, assert status 200, and return the parsed response."""
        response = self.post(f"/v1/{path}", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def get_feed_ids(self, user, **request):
        return [entry["id"] for entry in self.post_ok("feed", {"user": user, **request})["entries"]]

    def add_posts(self, count, **fields):
        """Add items p0, p1, ..., newest first, each with a different author."""
        posts = [
            {"id": f"p{index}", "author": f"a{index}", "created": NOW - 60 * (index + 1), **fields}
            for index in range(count)
        ]
        self.post_ok("items", posts)


@pytest.fixture
def start_app(server, clock):
    """Return a function that starts an application. `config` is a dict or a path; `options` are `ServerSettings`."""
    with ExitStack() as exit_stack:

        def start_app(config=None, redis=server.url, **options):
            options = {"build_every": None} | options
            settings = ServerSettings(redis, None if isinstance(config, dict) else config, **options)
            app = create_app(settings, AsyncEngine(redis, config=config, clock=clock))
            return exit_stack.enter_context(ApiClient(app, base_url="http://127.0.0.1:8000"))

        yield start_app


@pytest.fixture
def api(start_app):
    """A client of an application whose `home` surface returns the newest items."""
    return start_app({"surfaces": {"home": {"nominators": {"fresh": {}}, "ranker": {"kind": "newest"}}}})
