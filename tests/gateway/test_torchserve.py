"""Each weakness of TorchServe's front end, against `inf2serve serve` on both real versions.

The tests of one version share a server, which the last of them stops.
"""

import asyncio
import json
import re
import signal
import socket
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from http.client import HTTPResponse

import grpc
import httpx
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.clients import grpc_method, grpc_request, raw_request, send_raw
from tests.support.faults import NAN, FaultyHandler
from tests.support.processes import INF2SERVE, Command, eventually, start
from tests.support.server import ROOT, VERSIONS, ServerAddress, free_address, make_archive

pytestmark = [pytest.mark.server, pytest.mark.filterwarnings("ignore:deprecated")]

KEY = "Authorization: Bearer key-a\r\n"
ENDLESS = {"prompt": "a", "max_tokens": 19_000}
SHORT = {"prompt": "a", "max_tokens": 3, "stream": False}
FOREIGN = {"Origin": "https://evil.example"}


@dataclass
class Host:
    command: Command
    address: ServerAddress
    http: httpx.Client

    @property
    def log(self):
        lines = map(
            json.loads, filter(lambda each: each.endswith("}"), self.command.output.split("\n"))
        )
        return [line for line in lines if line["message"] == "request"]

    @property
    def worker(self):
        return psutil.Process(self.address.describe("m")["workers"][0]["pid"])

    def send(self, body, version="1.1", headers=""):
        return send_raw(self.address.port, raw_request(body, version, KEY + headers))

    def answers(self):
        return self.http.post("/predictions/m", json=SHORT).status_code == 200

    @contextmanager
    def full(self):
        """Both slots are busy, and so is the place beyond them."""
        with ExitStack() as stack:
            for _ in range(3):
                stack.enter_context(self.send(ENDLESS))
            eventually(lambda: self.address.total("inf2serve_busy_slots") == 2)
            eventually(lambda: self.address.total("inf2serve_open_requests") == 3)
            yield


@pytest.fixture(scope="module", params=VERSIONS)
def real(request, checkpoints, tmp_path_factory):
    home, address = tmp_path_factory.mktemp("real"), free_address()
    make_archive(home / "m", checkpoints["opt"], {"handler": {"batch_size": 2}}, FaultyHandler)
    (home / "keys").write_text("alice key-a\nbob key-b\n")
    (home / "mine.properties").write_text("vmargs=-Xmx128m -XX:TieredStopAtLevel=1\n")
    options = ["--port", address.port, "--grpc-port", address.grpc_port, "--log-format", "json"]
    arguments = [*INF2SERVE, "serve", "m", "--api-key-file", "keys", *options]
    env, key = {"TS_CONFIG_FILE": "mine.properties"}, {"Authorization": "Bearer key-a"}
    with (
        start(*arguments, env=env, cwd=home, version=request.param) as command,
        httpx.Client(base_url=address.url, headers=key, timeout=120) as http,
    ):
        command.wait_for(lambda: "Ready" in command.output)
        assert ("startupTimeout" in address.describe("m")) == (request.param == "0.12.0")
        yield Host(command, address, http)


def read_reply(connection):
    with HTTPResponse(connection) as reply:
        reply.begin()
        return json.loads(reply.read())


def test_management_cannot_stall_the_model(real):
    url = f"http://127.0.0.1:{real.address.port + 1}/models/m"
    assert httpx.get(f"{url}?customized=true", headers=FOREIGN).status_code == 403
    assert httpx.get(f"{url}?customized=true").status_code == 400
    assert httpx.put(f"{url}?min_worker=2").status_code == 405
    assert real.answers() and real.address.is_ready("m")


def test_a_web_page_cannot_post_text(real):
    headers = FOREIGN | {"Host": "evil.example", "Content-Type": "text/plain"}
    assert real.http.post("/predictions/m", content="a", headers=headers).status_code == 403


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        ("application/x-www-form-urlencoded", "a=100%zz"),
        ("multipart/form-data; boundary=x", "--x\r\nContent-Disposition: zzz\r\n\r\n"),
    ],
)
def test_a_malformed_form_is_the_clients_fault(real, content_type, body):
    reply = real.http.post("/predictions/m", content=body, headers={"Content-Type": content_type})
    assert reply.status_code == 400 and "form" in reply.json()["error"]["message"]


def test_large_keyless_bodies_take_no_memory(real):
    gateway, body = psutil.Process(real.command.process.pid), bytes(6_000_000)
    head = b"POST /predictions/m HTTP/1.1\r\nHost: localhost\r\nContent-Length: 6000000\r\n\r\n"
    before = gateway.memory_info().rss
    with ExitStack() as stack:
        connections = [stack.enter_context(send_raw(real.address.port, head)) for _ in range(100)]
        for connection in connections:
            assert read_reply(connection)["error"]["code"] == "invalid_api_key"
        for connection in connections:
            connection.sendall(body[1:])
        assert gateway.memory_info().rss - before < 60e6
    assert real.answers()


def test_queued_clients_that_hang_up_lose_their_places(real):
    with real.full():
        with ExitStack() as stack:
            for _ in range(100):
                stack.enter_context(real.send(SHORT))
            eventually(lambda: real.address.total("inf2serve_queued_requests") == 100)
        eventually(lambda: real.address.total("inf2serve_queued_requests") == 0)
        waiting = real.send(SHORT)
    with waiting:
        assert len(read_reply(waiting)["tokens"]) == 3


def test_a_grpc_call_past_its_deadline_frees_its_slot(real):
    with grpc.insecure_channel(f"127.0.0.1:{real.address.grpc_port}") as channel:

        def predict(body, key="key-a", timeout=120):
            request = grpc_request("m", data=json.dumps(body), authorization=f"Bearer {key}")
            return channel.unary_stream(grpc_method("StreamPredictions"))(request, timeout=timeout)

        assert b"invalid_api_key" in next(predict(SHORT, "wrong"))
        for call in [predict(ENDLESS, timeout=1) for _ in range(2)]:
            with pytest.raises(grpc.RpcError, match="DEADLINE"):
                next(call)
        [reply] = predict(SHORT, timeout=60)  # The two would take 95 s.
    assert reply.endswith(real.http.post("/predictions/m", json=SHORT).content)


@pytest.fixture(scope="module")
def burst(real):
    """200 requests at once from OpenAI's client, which all wait a second, and the metrics."""

    def totals():
        names = ["open_requests", "first_token_seconds_sum", "first_token_seconds_count"]
        return {name: real.address.total(f"inf2serve_{name}") for name in names}

    async def run():
        url = f"{real.address.url}/v1"
        async with openai.AsyncOpenAI(base_url=url, api_key="key-a", max_retries=0) as client:
            with real.full():
                calls = [
                    client.completions.create(model="m", prompt="a", max_tokens=1)
                    for _ in range(200)
                ]
                replies = asyncio.gather(*calls)
                while real.address.total("inf2serve_queued_requests") < 200:
                    await asyncio.sleep(0.2)
                waiting = totals()
                await asyncio.sleep(1)
            return await replies, waiting

    replies, waiting = asyncio.run(run())
    eventually(lambda: not totals()["open_requests"])
    return replies, waiting, totals()


def test_a_burst_is_served_whole(burst):
    assert [reply.usage.completion_tokens for reply in burst[0]] == [1] * 200


def test_the_metrics_count_the_queue(burst):
    _, waiting, after = burst
    assert waiting["open_requests"] == 203
    assert after["first_token_seconds_count"] - waiting["first_token_seconds_count"] >= 200
    assert after["first_token_seconds_sum"] - waiting["first_token_seconds_sum"] > 200


def test_the_dashboard_charts_only_metrics_that_exist(real, burst):
    assert real.answers()
    dashboard = json.loads((ROOT / "deploy/grafana/inf2serve.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    charted = set(re.findall(r"inf2serve_\w+", " ".join(queries)))
    assert len(charted) > 15

    def served():
        page = httpx.get(f"http://127.0.0.1:{real.address.port + 2}/metrics").text
        return {family.name for family in text_string_to_metric_families(page)}

    eventually(lambda: {re.sub("_(total|bucket)$", "", name) for name in charted} <= served())


def test_pipelined_requests_get_a_response_each_in_order(real):
    bodies = [{"prompt": prompt, "max_tokens": 20} for prompt in ("first", "second")]
    requests = raw_request(bodies[0], headers=KEY) + raw_request(
        bodies[1], headers=KEY + "Connection: close\r\n"
    )
    with send_raw(real.address.port, requests) as connection:
        _, *replies = connection.makefile("rb").read().split(b"HTTP/1.1 200 OK")
    for body, reply in zip(bodies, replies, strict=True):
        lines = [json.loads(line) for line in reply.splitlines() if line.startswith(b"{")]
        whole = real.http.post("/invocations", json=body | {"stream": False}).json()
        assert "".join(line["text"] for line in lines) == whole["text"]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("version", "header"),
    [("1.0", ""), ("1.0", "Connection: keep-alive\r\n"), ("1.1", "Connection: close\r\n")],
)
def test_old_and_closing_clients_get_a_body_that_ends(real, version, header, stream):
    with real.send(SHORT | {"stream": stream}, version, header) as connection:
        with HTTPResponse(connection) as reply:
            reply.begin()
            assert reply.chunked == (stream and version == "1.1")
            assert json.loads(reply.read().splitlines()[-1])["finish_reason"] == "length"
        if stream or "keep-alive" not in header:
            assert connection.recv(1) == b""


def test_a_request_id_is_kept_and_logged(real):
    reply = real.http.post(
        "/v1/completions", json=SHORT | {"prompt": "private"}, headers={"X-Request-Id": "mine"}
    )
    assert reply.headers["X-Request-Id"] == "mine"
    eventually(lambda: "mine" in [line["id"] for line in real.log])
    [line] = [line for line in real.log if line["id"] == "mine"]
    assert (line["key"], line["status"], line["generated_tokens"]) == ("alice", 200, 3)
    assert line["prompt_tokens"] == reply.json()["usage"]["prompt_tokens"]
    assert "private" not in real.command.output


def test_ts_config_file_is_honoured(real):
    assert "-Xmx128m" in real.worker.parent().cmdline()


def test_only_the_gateway_can_reach_a_replica(real):
    listeners = [each for each in real.worker.parent().net_connections() if each.status == "LISTEN"]
    assert len(listeners) == 2  # TorchServe's gRPC servers.
    for each in listeners:
        with pytest.raises(OSError, match="unreachable"):
            socket.create_connection(each.laddr)


def test_a_late_failure_has_its_status_or_resets_its_stream(real):
    body = {"prompt": NAN, "max_tokens": 99}
    with real.send(ENDLESS):  # Beside a neighbour, TorchServe can reset nothing.
        reply = real.http.post("/v1/completions", json=body)
        assert (reply.status_code, reply.json()["error"]["type"]) == (500, "server_error")
        with pytest.raises(httpx.TransportError):
            real.http.post("/v1/completions", json=body | {"stream": True})


def test_a_prefix_is_reused_only_under_its_own_key(real):
    def cached_tokens(key):
        body, headers = (
            SHORT | {"prompt": "A long secret. " * 10},
            {"Authorization": f"Bearer {key}"},
        )
        usage = real.http.post("/v1/completions", json=body, headers=headers).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached_tokens(key) > 0 for key in ("key-a", "key-a", "key-b")] == [False, True, False]


def test_sigterm_waits_for_a_slow_reader_and_a_stalled_handler(real):
    """Keep this test last: it stops the server that the file shares."""
    large = {"model": "m", "prompt": "a", "max_tokens": 300, "logprobs": 20}
    worker = real.worker
    with real.send(large) as slow, real.send(SHORT | {"max_tokens": 400}) as stalled:
        eventually(lambda: real.address.total("inf2serve_open_requests") == 2)
        worker.suspend()
        real.command.process.send_signal(signal.SIGTERM)
        time.sleep(1.5)
        assert real.http.get("/health").status_code == 503
        worker.resume()
        assert len(read_reply(stalled)["tokens"]) == 400
        time.sleep(0.5)
        assert real.command.process.poll() is None
        assert read_reply(slow)["usage"]["completion_tokens"] == 300
    assert real.command.process.wait() == 0
    eventually(lambda: not real.command.family())
    # Of all that this file did, TorchServe has had nothing to say.
    assert "[m/0]" not in real.command.output.partition("Ready")[2]
