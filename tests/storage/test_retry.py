import pytest
from redis.exceptions import AskError, MovedError

from feedloom.storage.retry import send_to_cluster
from feedloom.storage.steps import resume_generator

FIRST_NODE = ("10.0.0.1", 7000)
GET_COMMAND = ("GET", "key")


@pytest.mark.parametrize(("redirect_host", "expected_host"), [("10.0.0.2", "10.0.0.2"), ("", FIRST_NODE[0])])
@pytest.mark.parametrize(
    ("redirect", "expected_commands"), [(AskError, [("ASKING",), GET_COMMAND]), (MovedError, [GET_COMMAND])]
)
def test_redirect_uses_its_host_or_defaults_to_the_same_host(redirect_host, expected_host, redirect, expected_commands):
    retries = send_to_cluster([GET_COMMAND], lambda slot: FIRST_NODE)
    assert next(retries).batches == {FIRST_NODE: [GET_COMMAND]}
    attempt = retries.send({FIRST_NODE: [redirect(f"12539 {redirect_host}:7001")]})
    batches = attempt.batches or retries.send({}).batches
    assert batches == {(expected_host, 7001): expected_commands}
    assert resume_generator(retries, {(expected_host, 7001): [b"OK", b"value"][-len(expected_commands) :]}) == (
        True,
        [b"value"],
    )
