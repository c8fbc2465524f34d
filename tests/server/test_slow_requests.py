import threading
from concurrent.futures import ThreadPoolExecutor

from feedloom.server import fast_path


def test_other_requests_are_served_while_a_large_body_is_validated(api, monkeypatch):
    parse_body = fast_path._parse_body
    entered = threading.Event()
    released = threading.Event()

    def parse_slowly(adapter, content):
        if len(content) > fast_path.MAX_INLINE_BODY_BYTES:
            entered.set()
            assert released.wait(30)
        return parse_body(adapter, content)

    monkeypatch.setattr(fast_path, "_parse_body", parse_slowly)
    api.add_posts(1)
    with ThreadPoolExecutor(1) as pool:
        large_request = pool.submit(api.post_ok, "events", [{"user": "u" * 500, "item": "p0"}] * 200)
        assert entered.wait(30)
        api.post_ok("events", [{"user": "ann", "item": "p0"}])
        assert api.get_feed_ids("bob") == ["p0"]
        released.set()
        assert large_request.result(30) == {"ok": True}
