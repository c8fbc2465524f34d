from tests.faults.conftest import exit_stack, expected_results, open_engine

__all__ = ["exit_stack", "expected_results", "open_engine"]
