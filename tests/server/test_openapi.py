import os
import subprocess
import sys

from feedloom import AsyncEngine
from feedloom.server import ServerSettings, create_app
from tests.helpers import NOW
from tests.server.live_server import serve_in_thread

CONFIG = {"predictors": {"shop": {"matrices": {"users": {}}}}}
# A request can fit the schema and still be wrong, as an unknown surface is, so acceptance is not checked.
SCHEMATHESIS_CONFIG = """
[parameters]
"path.name" = "shop"

[checks]
positive_data_acceptance.enabled = false
negative_data_rejection.expected-statuses = ["4XX"]
"""


def test_operation_ids_are_unique_and_security_is_declared(start_app):
    key = "0123456789abcdef"
    schema = start_app(api_keys=[key]).get("/openapi.json", headers={"Authorization": f"Bearer {key}"}).json()
    operations = [operation["operationId"] for path in schema["paths"].values() for operation in path.values()]
    assert len(operations) == len(set(operations)) > 40
    assert schema["paths"]["/v1/feed"]["post"]["security"] == [{"HTTPBearer": []}]
    assert schema["paths"]["/v1/events"]["post"]["requestBody"]["content"]["application/json"]["schema"]["maxItems"]


def test_schemathesis_finds_no_failures(server, tmp_path):
    """Set FEEDLOOM_FUZZ to a number of examples for each operation to search far longer."""
    (tmp_path / "schemathesis.toml").write_text(SCHEMATHESIS_CONFIG)
    max_examples = os.environ.get("FEEDLOOM_FUZZ")
    fuzz_options = [
        "--max-examples",
        max_examples or "4",
        "--phases",
        "coverage,fuzzing" if max_examples else "fuzzing",
    ]
    app = create_app(
        ServerSettings(server.url, build_every=None), AsyncEngine(server.url, config=CONFIG, clock=lambda: NOW)
    )
    with serve_in_thread(app) as url:
        command_line = [
            sys.executable,
            "-m",
            "schemathesis.cli",
            "run",
            f"{url}/openapi.json",
            "--seed",
            "1",
            *fuzz_options,
        ]
        result = subprocess.run(
            [*command_line, "--suppress-health-check", "all"], cwd=tmp_path, capture_output=True, text=True
        )
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    operation_count = sum(map(len, app.openapi()["paths"].values()))
    assert f"Tested: {operation_count}\n" in result.stdout
