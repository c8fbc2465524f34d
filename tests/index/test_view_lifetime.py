"""Reference counting frees a replaced catalogue, which is too large to wait for a full garbage collection."""

import gc
import weakref

import pytest

from feedloom import Item
from tests.helpers import make_ids, make_items, make_like_events


# The tracebacks of fakeredis's NOSCRIPT errors form reference cycles that include the caller's frames.
@pytest.mark.parametrize("client", ["redis"], indirect=True)
def test_replaced_catalogue_is_freed_without_garbage_collection(make_engine, request):
    engine = make_engine()
    engine.add_items(
        make_items(
            60,
            author=lambda index: f"a{index % 9}",
            tags=lambda index: [f"t{index % 3}"],
            title=lambda index: f"recipe number{index % 7}",
            embedding=lambda index: [1.0, index % 5, index % 11],
            lat=48.0,
            lon=2.0,
        )
    )
    engine.record(
        event for index in range(20) for event in make_like_events(f"u{index}", *make_ids(range(index, index + 6)))
    )
    engine.mute("u1", words=["number3"])
    engine.build()

    def serve_pages():
        assert engine.feed("u1", location=(48, 2), limit=5).ids
        assert engine.feed("u1", "nearby", location=(48, 2), limit=5).ids
        assert engine.feed("u1", "related", items=["p1"], limit=5).ids

    gc.disable()
    request.addfinalizer(gc.enable)
    serve_pages()
    old_catalogue = weakref.ref(engine.service.runtime.replica.view.catalogue)
    engine.add_items(Item(f"new{index}") for index in range(len(old_catalogue().items)))  # exceeds its capacity
    serve_pages()
    assert old_catalogue() is None
