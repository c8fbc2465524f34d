import traceback

import pytest

from feedloom import AsyncEngine, ConfigError, Engine, Item

PASSWORD = "s3cret"


@pytest.fixture(params=[Engine, AsyncEngine])
def get_error(request):
    """Returns the message of the ConfigError for a URL, after checking that its traceback has no password."""

    def get_error(url):
        with pytest.raises(ConfigError) as raised:
            request.param(url)
        assert PASSWORD not in "".join(traceback.format_exception(raised.value))
        return str(raised.value)

    return get_error


@pytest.mark.parametrize("scheme", ["redis", "rediss", "redis+cluster", "rediss+cluster"])
@pytest.mark.parametrize(
    "option",
    [
        "ssl=true",
        "unknown=",
        "timeout=3",
        "retry=3",
        "socket_timeout=soon",
        "socket_timeout=-1",
        "max_connections=0",
        "max_connections=1.5",
        "protocol=4",
        "allow_eviction=maybe",
    ],
)
def test_invalid_option_is_named(get_error, server, scheme, option):
    name = option.partition("=")[0]
    assert f"'{name}'" in get_error(f"{scheme}://ann:{PASSWORD}@127.0.0.1:{server.port}?{option}")
    assert f"'{name}'" in get_error(f"{scheme}://127.0.0.1:{server.port}?password={PASSWORD}&{option}")


def test_error_suggests_a_correction(get_error, server, tmp_path):
    assert "rediss://" in get_error(f"{server.url}?ssl=true")
    assert "rediss://" in get_error(f"{server.url}?ssl_ca_certs=ca.pem")
    assert "did you mean 'socket_timeout'" in get_error(f"{server.url}?socket_timout=1")
    assert "'socket_keepalive'" in get_error(f"unix://{tmp_path}/redis.sock?socket_keepalive=true")
    assert "'db'" in get_error("memory://?db=1")


@pytest.mark.parametrize(
    "password", [f"{PASSWORD}/x", f"{PASSWORD}#x", f"{PASSWORD}?x", f"1?{PASSWORD}=x", f"1/{PASSWORD}", f"[{PASSWORD}]"]
)
def test_unencoded_password_is_not_quoted(get_error, server, password):
    assert "percent-encode" in get_error(f"redis://localhost:{password}@127.0.0.1:{server.port}")


def test_unencoded_ampersand_in_a_password_option_is_not_quoted(get_error, server):
    assert "percent-encode" in get_error(f"{server.url}?password=x&{PASSWORD}")


def test_supported_options_reach_the_connection(server, open_engine):
    engine = open_engine(
        f"{server.url}/3?client_name=feed@web&protocol=3&health_check_interval=5&socket_keepalive=true"
    )
    engine.add_items([Item("p1")])
    assert [(row["db"], row["name"]) for row in server.client.client_list() if row["name"]] == [("3", "feed@web")]
