"""The learned blend in the console's preview."""

import httpx2

from feedloom import AsyncEngine, Engine
from feedloom.server import ServerSettings, create_app
from tests.generated_logs import generate_dense_log
from tests.server.live_server import serve_in_thread


def test_preview_has_the_learned_values_of_its_surface(server, clock):
    items, events = generate_dense_log(6000)
    with Engine(server.url, clock=clock) as engine:
        engine.add_items(items)
        engine.record(events)
        engine.build()
    app = create_app(ServerSettings(server.url, build_every=None), AsyncEngine(server.url, clock=clock))
    with serve_in_thread(app) as url:
        home, following = (
            httpx2.post(f"{url}/console/preview", json={"user": "u1", "surface": surface}, trust_env=False).json()
            for surface in ("home", "following")
        )
    assert following["learned"] is None
    assert home["learned"]["request_count"] > 0
    assert home["learned"]["sources"]["item_similarity"] > home["learned"]["sources"]["fresh"]
    assert "popularity_2d" in home["learned"]["factors"]
