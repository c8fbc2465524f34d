import socket

import pytest

from feedloom.cli import main
from feedloom.errors import StorageError
from feedloom.streaming import admin
from feedloom.streaming.settings import StreamSettings, parse_build_interval, parse_metrics_address, read_properties
from tests.servers import HOST


@pytest.fixture
def get_startup_error(server, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FEEDLOOM_CONFIG", raising=False)
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)

    def get_startup_error(*arguments):
        assert main(["worker", "--redis", server.url, *arguments]) == 1
        return capsys.readouterr().err

    return get_startup_error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--topic events", "--kafka and --topic go together"),
        ("--group g", "need --kafka"),
        ("--redis memory://", "memory:// is private to one process"),
        ("--build-every never", "nothing to do"),
        ("--build-every often", "takes a duration such as 90s"),
        ("--build-every 0s", "takes a duration such as 90s"),
        ("--metrics 99999", "a port from 1 to 65535"),
        ("--metrics a..b:9100", "cannot serve metrics on port 9100 of a..b"),
        ("--config absent.toml", "absent.toml"),
        ("--kafka {kafka} --topic ^.*", "is not a valid topic name"),
        ("--kafka {kafka} --topic a --dead-letters a", "would loop"),
        ("--kafka {kafka} --topic a --kafka-config absent", "cannot read absent"),
        ("--kafka {kafka} --topic spelled-wrongly", "no topic 'spelled-wrongly'"),
    ],
)
def test_invalid_option_fails_at_startup(get_startup_error, mock_cluster, arguments, message):
    assert message in get_startup_error(*arguments.format(kafka=mock_cluster.address).split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("enable.auto.offset.store=true", "is reserved"),
        ("acks=0", "is reserved"),
        ("transactional.id=a", "is reserved"),
        ("error_cb=x", "error_cb takes a Python object"),
        ("group.id=g", "as --group"),
        ("no.such.property=1", "no.such.property"),
        ("# the password\nhunter2", "line 2: write a property as NAME=VALUE"),
    ],
)
def test_invalid_kafka_property_error_names_it_and_omits_secrets(
    get_startup_error, mock_cluster, tmp_path, text, message
):
    (tmp_path / "kafka.properties").write_text(text)
    stderr = get_startup_error("--kafka", mock_cluster.address, "--topic", "a", "--kafka-config", "kafka.properties")
    assert message in stderr and "hunter2" not in stderr


def test_metrics_port_in_use_fails_at_startup(get_startup_error, server):
    assert f"cannot serve metrics on port {server.port}" in get_startup_error("--metrics", str(server.port))


def test_unresponsive_broker_raises_storage_error(monkeypatch):
    monkeypatch.setattr(admin, "STARTUP_TIMEOUT_SECONDS", 0.2)
    with socket.create_server((HOST, 0)) as unresponsive_socket:
        address = f"{HOST}:{unresponsive_socket.getsockname()[1]}"
        settings = StreamSettings(
            brokers=address, topic="a", group="g", dead_letter_topic="b", properties={"log_level": "0"}
        )
        with pytest.raises(StorageError, match=f"cannot reach Kafka at {address}"):
            admin.KafkaAdmin(settings).ensure_topics()


def test_options_are_parsed(tmp_path):
    (tmp_path / "kafka").write_bytes(b"\xef\xbb\xbf# TLS\r\nsecurity.protocol = ssl\r\n\r\nsasl.password=a=b#c\r\n")
    assert read_properties(tmp_path / "kafka") == {"security.protocol": "ssl", "sasl.password": "a=b#c"}
    assert [parse_build_interval(text) for text in ("90s", "6h", "never")] == [90, 21600, None]
    assert [parse_metrics_address(text) for text in ("9100", "[::1]:9100")] == [("127.0.0.1", 9100), ("::1", 9100)]
