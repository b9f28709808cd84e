"""Stock clients against `inf2serve serve` and a real model. Nothing here imports inf2serve."""

import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
from recorder import Recorder

HERE = Path(__file__).parent
SERVERS_ENVIRONMENT = dict(os.environ)

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_IMPLICIT_TOKEN="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    LANGSMITH_TRACING="false",
    LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    LITELLM_OFFLINE_MODE="True",
    LITELLM_TELEMETRY="False",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    **dict.fromkeys(["ANTHROPIC_API_KEY", "OPENAI_API_KEY"], "unused"),
)

other_hosts = []


def keep_to_loopback(event, arguments):
    """No client may reach the provider that it was written for."""
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        other_hosts.append(host)
        raise OSError(f"A client tried to reach {host}")


sys.addaudithook(keep_to_loopback)


def pytest_addoption(parser):
    parser.addoption("--inf2serve", default="inf2serve", help="the command that serves")
    parser.addoption("--model", help="what ../teach.py made, or a model that knows tools")
    parser.addoption("--url", help="a server that runs already, with this folder's config")
    parser.addoption("--record", action="store_true", help="write ../requests.jsonl again")


def free_port():
    first, last = map(int, os.environ.get("TEST_PORTS", "10000-32000").split("-"))
    for port in range(first, last, 10):
        with suppress(OSError):
            for each in range(port, port + 4):
                socket.create_server(("127.0.0.1", each)).close()
            return port
    raise OSError("No port is free")


def is_healthy(url):
    with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=10):
        return True
    return False


@pytest.fixture(scope="session")
def server(pytestconfig):
    if url := pytestconfig.getoption("url"):
        yield url
        return
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [pytestconfig.getoption("inf2serve"), "serve", pytestconfig.getoption("model")]
    command += ["--name", "smol", "--config", HERE / "model-config.yaml"]
    command += ["--port", str(port), "--grpc-port", str(port + 3)]
    with subprocess.Popen(command, env=SERVERS_ENVIRONMENT) as process:
        try:
            while not is_healthy(url):
                assert process.poll() is None, "The server did not start"
                time.sleep(0.5)
            yield url
        finally:
            process.terminate()


@pytest.fixture(scope="session")
def recorder(pytestconfig, server):
    if not pytestconfig.getoption("record"):
        yield None
        return
    with Recorder(free_port(), server, HERE.parent / "requests.jsonl") as recorder:
        yield recorder


@pytest.fixture(params=["unasked", "forced"])
def tool_choice(request):
    """A loop's first turn: the model calls by itself, or the client's own option makes it."""
    return lambda forced: {"tool_choice": forced} if request.param == "forced" else {}


@pytest.fixture
def url(request, server, recorder):
    """The server's root."""
    if recorder:
        recorder.client = request.module.__name__.removeprefix("test_")
    other_hosts.clear()
    yield recorder.url if recorder else server
    assert not other_hosts
