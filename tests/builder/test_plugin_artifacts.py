"""The manual's nominator, which has its own artifact, works in every way that an engine is run."""

import asyncio
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

from feedloom import AsyncEngine, Engine, Event, Item, ingest
from feedloom.components import registry
from feedloom.replay import replay
from feedloom.testing import NominatorContract
from tests.helpers import NOW, get_source_scores, make_items

MANUAL = (Path(__file__).parents[2] / "docs" / "artifacts.md").read_text(encoding="utf-8")
PLUGIN_SOURCE = re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1]
CONFIG = {"surfaces": {"home": {"exposure": "off", "nominators": {"markov": {}}, "fallback": []}}}
HISTORIES = {"ann": "ab", "bob": "ab", "cy": "acd", "reader": "a"}
EVENTS = [
    Event(user, item, "like", NOW - 100 + position)
    for user, items in HISTORIES.items()
    for position, item in enumerate(items)
]
EXPECTED_SCORES = {"b": 2, "c": 1}


@pytest.fixture(autouse=True)
def plugin(monkeypatch):
    monkeypatch.setattr(registry, "_registry", dict(registry._registry))
    monkeypatch.setitem(sys.modules, "markov", module := types.ModuleType("markov"))
    exec(PLUGIN_SOURCE, vars(module))
    return module


def test_example_imports_only_the_plugin_api():
    assert re.findall(r"(?:from|import) (feedloom\S*)", PLUGIN_SOURCE) == ["feedloom.plugins"]


def test_engine_serves_the_artifact_after_the_first_build(make_engine):
    engine = make_engine(CONFIG)
    engine.record(EVENTS)
    page = engine.feed("reader")
    assert (page.ids, list(page.degraded)) == ([], [])
    make_engine(CONFIG).build()
    assert get_source_scores(engine.feed("reader"), "markov") == EXPECTED_SCORES


def test_artifact_is_loaded_again_for_an_enlarged_catalogue(make_engine):
    engine = make_engine(CONFIG)
    engine.record(EVENTS)
    engine.add_items(make_items(1))
    engine.build()
    engine.warm()
    catalogue = engine.service.runtime.replica.view.catalogue
    engine.add_items([*make_items(2000), *(Item(name) for name in "abcd")])
    assert get_source_scores(engine.feed("reader"), "markov") == EXPECTED_SCORES
    assert engine.service.runtime.replica.view.catalogue is not catalogue


def test_async_engine_builds_and_serves_the_artifact(clock):
    async def get_page():
        async with AsyncEngine("memory://", config=CONFIG, clock=clock) as engine:
            await engine.record(EVENTS)
            await engine.build()
            return await engine.feed("reader")

    assert get_source_scores(asyncio.run(get_page()), "markov") == EXPECTED_SCORES


def test_another_process_loads_the_artifact(server, clock):
    with Engine(server.url, config=CONFIG, clock=clock) as engine:
        engine.record(EVENTS)
        engine.build()
    script = f"""{PLUGIN_SOURCE}
from feedloom import Engine
page = Engine({server.url!r}, config={CONFIG!r}, clock=lambda: {NOW}).feed("reader")
print(sorted((entry.id, int(entry.sources["markov"])) for entry in page.entries))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.strip() == str(sorted(EXPECTED_SCORES.items()))


def test_replay_trains_the_artifact(tmp_path):
    """Every user walks the same cycle of items, so the latest item determines the next."""
    rows = [f"u{user},p{(user + step) % 30},{NOW + 1000 * step + user}" for user in range(60) for step in range(10)]
    path = tmp_path / "events.csv"
    path.write_text("\n".join(["user,item,time", *rows]))
    with ingest.read(events=path) as log:
        result = replay(log, CONFIG).results[0]
    assert (result.hit_rate, result.mrr) == (1, 1)


class TestMarkovContract(NominatorContract):
    @pytest.fixture(autouse=True)
    def set_component(self, plugin):
        self.component = plugin.MarkovNominator

    def prepare(self, engine, redis):
        engine.record(Event("author-9", f"item-{n}", "like", NOW - 100 + n) for n in range(5))
        engine.record([Event("user-0", "item-0", "like", NOW - 50)])
