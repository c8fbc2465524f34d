"""Sentinel and TLS, through the application's own client."""

import subprocess

import pytest

from feedloom import StorageError
from tests import sample_dataset
from tests.helpers import make_items
from tests.servers import HOST, find_free_port, start_redis_server, wait_until

pytestmark = pytest.mark.servers


def test_engine_follows_a_sentinel_failover(expected_results, exit_stack, open_engine):
    primary = exit_stack.enter_context(start_redis_server("--repl-diskless-sync-delay", "0"))
    replica = exit_stack.enter_context(start_redis_server("--replicaof", HOST, str(primary.port)))
    wait_until(lambda: replica.has_caught_up_with(primary))
    settings = f"sentinel monitor feed {HOST} {primary.port} 1\nsentinel failover-timeout feed 2000\n"
    sentinel = exit_stack.enter_context(start_redis_server("--sentinel", settings=settings))
    wait_until(lambda: [info for info in sentinel.client.sentinel_slaves("feed") if info["master-link-status"] == "ok"])
    engine = open_engine(lambda module: module.Sentinel([(HOST, sentinel.port)]).master_for("feed"))
    call_indices = iter(range(100))

    def call_with_failover(method, *arguments):
        if next(call_indices) == 5:
            wait_until(lambda: replica.has_caught_up_with(primary))
            primary.kill()
            sentinel.client.sentinel_set("feed", "down-after-milliseconds", 1000)
        wait_until(lambda: [method(*arguments)], StorageError)

    assert sample_dataset.run_scenario(engine, call_with_failover) == expected_results
    assert replica.client.info("replication")["role"] == "master"


def test_tls_connects_only_with_a_trusted_certificate(expected_results, exit_stack, open_engine, tmp_path):
    key = str(tmp_path / "key.pem")
    certificate = str(tmp_path / "certificate.pem")
    port = find_free_port()
    openssl_command = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:{HOST}"
    subprocess.run([*openssl_command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls_arguments = "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-ca-cert-file", certificate
    exit_stack.enter_context(
        start_redis_server("--tls-port", str(port), *tls_arguments)
    )  # it requires a client certificate
    tls_options = {"ssl_ca_certs": certificate, "ssl_certfile": certificate, "ssl_keyfile": key}
    assert (
        sample_dataset.run_scenario(
            open_engine(lambda module: module.Redis(host=HOST, port=port, ssl=True, **tls_options))
        )
        == expected_results
    )

    url = f"rediss://{HOST}:{port}"
    assert open_engine(f"{url}?{'&'.join(map('='.join, tls_options.items()))}").is_known("u1")
    with pytest.raises(StorageError, match="certificate verify failed"):
        open_engine(url).add_items(make_items(1))
