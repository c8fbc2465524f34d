"""Describes what users' programs and files rely on, through the public interface only.

Each `list_*` function returns a set of names. `expected/` holds the sets of release 0.2.1, which must remain subsets of
today's. To add a release's names, run `python -m tests.released.snapshots` with that release on `PYTHONPATH`.
"""

import contextlib
import gzip
import importlib
import inspect
import io
import json
import pkgutil
import re
import tempfile
import tomllib
from annotationlib import Format
from pathlib import Path

from fastapi.testclient import TestClient

from feedloom import AsyncEngine, Engine, Event, Item, cli, operations
from feedloom.ingest.sample import World
from feedloom.pagelog import PageLog
from feedloom.server import ServerSettings, create_app
from tests.servers import start_redis_server

EXPECTED_DIRECTORY = Path(__file__).parent / "expected"
NOW = 1_800_000_000.0
IMPORT_PATHS = {
    "feedloom": """AsyncEngine ConfigError Engine Entry Event Explanation FeedloomError InputError Item Matrix Page
        Predictor StorageError""",
    "feedloom.config": "load",
    "feedloom.ingest": "Log Reading load read",
    "feedloom.ingest.sample": "World",
    "feedloom.operations": "examine export restore",
    "feedloom.pagelog": "PageLog",
    "feedloom.plugins": """Candidates Context Count Duration Feature Filter Nominations Nominator Outcome Ranker Rule
        Weight register""",
    "feedloom.replay": "Fitted Report as_html fit replay",
    "feedloom.testing": "FilterContract NominatorContract RankerContract RuleContract",
}
ENGINE_METHODS = """add_baskets add_items block build close export_user feed follow follow_many forget_user get_items
    is_known rank record reload remove_items reset_exposure restore_items seen set_audience set_interests unblock undo
    unfollow update_item warm why"""
METHODS = {
    "feedloom:Engine": ENGINE_METHODS,
    "feedloom:AsyncEngine": ENGINE_METHODS,
    "feedloom:Predictor": """add_item add_pairs add_to_matrix all_items clean close delete_from_matrix delete_item
        delete_pair_from_matrix delete_set ensure_similarity_limit_is_obeyed from_settings items_for predictions_for
        process process_items related_items score sets_for similarities_for""",
    "feedloom.ingest:Log": "close",
    "feedloom.ingest.sample:World": "read save",
    "feedloom.plugins:Candidates": "scores",
    "feedloom.plugins:Context": "best hottest interests memory newest popularity recent_items",
    "feedloom.plugins:Feature": "values",
    "feedloom.plugins:Filter": "keep",
    "feedloom.plugins:Nominator": "nominate",
    "feedloom.plugins:Ranker": "score",
    "feedloom.plugins:Rule": "adjust",
    "feedloom.replay:Fitted": "save",
    "feedloom.replay:Report": "as_dict",
    "feedloom.testing:NominatorContract": "items prepare requests",
}
CONSTRUCTORS = """feedloom:Engine feedloom:AsyncEngine feedloom:Event feedloom:Item feedloom:Matrix feedloom:Predictor
    feedloom.ingest:Reading feedloom.ingest.sample:World feedloom.pagelog:PageLog"""
FUNCTIONS = """feedloom.config:load feedloom.ingest:load feedloom.ingest:read feedloom.operations:examine
    feedloom.operations:export feedloom.operations:restore feedloom.plugins:register feedloom.replay:as_html
    feedloom.replay:fit feedloom.replay:replay"""
# The manual passes these arguments only by position, and does not show their names.
UNNAMED_PARAMETERS = {
    "feedloom.ingest.sample:World.save": 0,
    "feedloom.operations:export": 1,
    "feedloom.operations:restore": 1,
    "feedloom.plugins:Context.newest": 0,
    "feedloom.replay:Fitted.save": 0,
}
COMMANDS = "build config demo doctor export feed fit import import-predictor replay serve why worker"
# The keys of these JSON objects are data, such as nominator names, and not field names.
DATA_MAPPINGS = {"sources", "memory", "attributes", "funnel", "weights", "parts"}


def get_parameters():
    """Return the `inspect.Parameter` list of each documented callable, without `self`, by qualified name."""
    names = [*CONSTRUCTORS.split(), *FUNCTIONS.split()]
    names += [f"{owner}.{method}" for owner, methods in METHODS.items() for method in methods.split()]
    parameters_by_name = {}
    for name in names:
        signature = inspect.signature(pkgutil.resolve_name(name), annotation_format=Format.FORWARDREF)
        parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "self"]
        if (position := UNNAMED_PARAMETERS.get(name)) is not None:
            parameters[position] = parameters[position].replace(name="_", kind=inspect.Parameter.POSITIONAL_ONLY)
        parameters_by_name[name] = parameters
    return parameters_by_name


def list_parameters():
    """List each way to call a documented callable: by keyword, by position, and without an optional argument."""
    names = set()
    for name, parameters in get_parameters().items():
        names.add(name)
        for position, parameter in enumerate(parameters):
            if parameter.kind is parameter.VAR_POSITIONAL:
                names.add(f"{name} takes variadic arguments from position {position}")
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                names.add(f"{name} takes {parameter.name} at position {position}")
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                names.add(f"{name} takes {parameter.name} by keyword")
            if parameter.default is not parameter.empty:
                names.add(f"{name} has a default for {parameter.name}")
    return names


def list_required_parameters():
    """List the parameters without a default. A new one would break existing callers."""
    return {
        f"{name} requires {parameter.name}"
        for name, parameters in get_parameters().items()
        for parameter in parameters
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def list_import_paths():
    return {
        f"{module}.{name}"
        for module, names in IMPORT_PATHS.items()
        for name in names.split()
        if hasattr(importlib.import_module(module), name)
    }


def list_field_paths(value, path):
    """List the dotted path of every key in a JSON value. The elements of a list share the suffix `[]`."""
    paths = {path}
    if isinstance(value, dict) and path.rpartition(".")[2] not in DATA_MAPPINGS:
        for key, child in value.items():
            paths |= list_field_paths(child, f"{path}.{key}")
    elif isinstance(value, (list, tuple)):
        for child in value:
            if isinstance(child, dict):
                paths |= list_field_paths(child, f"{path}[]")
    return paths


def run_command(*arguments):
    """Run the command line in this process, and return its standard output."""
    output = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    with contextlib.redirect_stdout(output), contextlib.suppress(SystemExit):
        cli.main([str(argument) for argument in arguments])
    return output.buffer.getvalue().decode()


def list_command_options():
    return {
        f"{command} {option}"
        for command in COMMANDS.split()
        for option in re.findall(r"^  (?:-\w, )?(--[a-z-]+)", run_command(command, "--help"), re.MULTILINE)
    }


def list_config_keys():
    """List the keys that `feedloom config` prints for `every_option.toml`."""
    config = tomllib.loads(run_command("config", Path(__file__).parent / "every_option.toml"))
    # Which nominators a built-in surface uses is a default, and may change.
    for name in ("home", "nearby", "following", "related", "cart"):
        config["surfaces"][name] = {}
    return list_field_paths(config, "config")


def populate_engine(engine):
    """Store one record of each kind."""
    engine.add_items(
        Item(f"p{index}", author=f"a{index}", created=NOW - 600, lat=1.0, lon=2.0, tags=["food"], title="Soup")
        for index in range(6)
    )
    engine.add_items([Item("own", author="bob", created=NOW - 600)])
    engine.record(Event(user, item, "like", NOW - 60) for user in ("bob", "eve") for item in ("p0", "p1"))
    engine.follow("bob", "a2")
    engine.block("bob", "a3")
    engine.set_interests("bob", ["food"])
    engine.set_audience("a4", "followers")
    engine.record([Event("leaver", "uncatalogued", "view", NOW - 60)])
    engine.forget_user("leaver")
    engine.remove_items(["p4"])
    engine.add_baskets({"order": ["p0", "p1"]})
    engine.build()
    engine.feed("bob", limit=1, request_id="first")


def list_stored_fields(server, directory):
    """List the fields of `export_user`, an export, the page log, and the manifest and profile in Redis."""
    page_log = directory / "pages.jsonl"
    with Engine(server.url, clock=lambda: NOW, observers=[PageLog(str(page_log))]) as engine:
        populate_engine(engine)
        paths = list_field_paths(engine.export_user("bob"), "export_user")
        operations.export(engine, directory / "export")
    paths |= list_field_paths(json.loads(page_log.read_text().splitlines()[0]), "page_log")
    paths |= list_field_paths(json.loads((directory / "export" / "manifest.json").read_text()), "export/manifest.json")
    for path in (directory / "export").glob("*.gz"):
        rows = [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]
        paths |= list_field_paths(rows, f"export/{path.name}")
    for key in server.client.scan_iter(_type="hash"):
        if manifest := server.client.hget(key, "manifest"):
            paths |= list_field_paths(json.loads(manifest), "stored_manifest")
    return paths


def list_command_fields(server, directory):
    """List the fields that each command prints with `--json`."""
    with Engine(server.url, clock=lambda: NOW) as engine:
        populate_engine(engine)
    files = [argument for kind, path in World().save(directory / "world").items() for argument in (f"--{kind}", path)]
    commands = [
        ["feed", "bob", "--now", int(NOW)],
        ["why", "bob", "p5", "--now", int(NOW)],
        ["doctor"],
        ["replay", "--requests", 20, "--builds", 1, *files],
        ["replay", "--mode", "session", "--requests", 20, "--builds", 1, *files],
        ["fit", "--out", directory / "fitted", "--requests", 60, "--trials", 2, *files],
    ]
    paths = set()
    for command in commands:
        paths |= list_field_paths(json.loads(run_command(*command, "--json", "--redis", server.url)), command[0])
    return paths


def list_http_fields(server):
    """List the fields of HTTP responses, and the routes, operation ids, schemas and properties of `/openapi.json`."""
    with Engine(server.url, clock=lambda: NOW) as engine:
        populate_engine(engine)
    config = {"predictors": {"shop": {"matrices": {"users": {}}}}}
    app = create_app(ServerSettings(server.url, None), AsyncEngine(server.url, config=config, clock=lambda: NOW))
    requests = [
        ("feed", {"user": "eve"}),
        ("rank", {"user": "newcomer", "ids": ["p5"]}),
        ("why", {"user": "bob", "item": "p5"}),
        ("seen", {"user": "bob", "ids": ["p5"]}),
        ("items/get", {"ids": ["p5"]}),
        ("follow", {"user": "eve", "authors": ["a1"]}),
        ("users/known", {"user": "bob"}),
        ("users/export", {"user": "bob"}),
        ("build", {}),
        ("predictors/shop/all_items", {}),
        ("events", [{"user": "bob"}]),  # an error response
    ]
    paths = set()
    with TestClient(app, base_url="http://127.0.0.1:8000") as client:
        for route, body in requests:
            paths |= list_field_paths(client.post(f"/v1/{route}", json=body).json(), f"response /v1/{route}")
        document = client.get("/openapi.json").json()
    for route, methods in document["paths"].items():
        paths |= {f"operation {method} {route} {operation['operationId']}" for method, operation in methods.items()}
    for name, schema in document["components"]["schemas"].items():
        paths |= list_field_paths(dict.fromkeys(schema.get("properties", ())), f"schema {name}")
    return paths


def read_expected(name):
    return set((EXPECTED_DIRECTORY / f"{name}.txt").read_text(encoding="utf-8").splitlines())


def write_expected(name, names):
    (EXPECTED_DIRECTORY / f"{name}.txt").write_text("".join(f"{line}\n" for line in sorted(names)), encoding="utf-8")


def record_release():
    """Write `expected/*.txt` from the feedloom that is importable."""
    with start_redis_server() as server, tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        write_expected("import_paths", list_import_paths())
        write_expected("parameters", list_parameters())
        write_expected("required_parameters", list_required_parameters())
        write_expected("command_options", list_command_options())
        write_expected("config_keys", list_config_keys())
        write_expected("stored_fields", list_stored_fields(server, directory))
        server.client.flushall()
        write_expected("http_fields", list_http_fields(server))
        server.client.flushall()
        write_expected("command_fields", list_command_fields(server, directory))


if __name__ == "__main__":
    record_release()
