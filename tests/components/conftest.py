import pytest

from feedloom.components import invocation, registry
from feedloom.components.registry import _registry


@pytest.fixture(autouse=True)
def isolated_registry(monkeypatch):
    """Give each test its own copy of the registry and of the rate limit on failure logs."""
    import feedloom.engine  # noqa: F401  registers the built-in components before the copy

    monkeypatch.setattr(registry, "_registry", dict(_registry))
    monkeypatch.setattr(invocation, "_last_log_times", {})
