import json
import os
import signal
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from inf2serve.errors import SetupError
from inf2serve.tools.bench.load import Outcome
from inf2serve.tools.bench.serve import figures, sweep
from inf2serve.tools.bench.traffic import Traffic
from inf2serve.tools.urls import base_url
from tests.support.server import make_archive, serve

TEXT = {"choices": [{"text": "several tokens", "finish_reason": None}]}
FINISH = {"choices": [{"text": "", "finish_reason": "length"}]}
USAGE = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 7}}


class Mock(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        server.keys.add(self.headers["Authorization"])
        server.before_reply()
        events = [*map(json.dumps, server.events), "[DONE]"]
        with suppress(ConnectionError):  # An interrupted client has left.
            self.send_response(server.status)
            self.end_headers()
            self.wfile.write("".join(f"data: {event}\r\n\r\n" for event in events).encode())

    def do_GET(self):
        self.send_response(200 if self.path == "/v1/models" else 404)
        self.end_headers()
        self.wfile.write(json.dumps({"data": self.server.models}).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mock():
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/predictions/tiny/1.0/v1"
        server.status, server.events = 200, [TEXT, TEXT, FINISH, USAGE]
        server.bodies, server.keys, server.before_reply = [], set(), lambda: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_figures_follow_their_formulas():
    outcomes = [
        Outcome(0.0, 1.0, [0.2, 0.6, 1.0], input_tokens=10, output_tokens=9),
        Outcome(1.0, 4.0, [2.0, 4.0], input_tokens=20, output_tokens=11),
        Outcome(2.0, 3.0, [2.1], error="HTTP 500"),
    ]
    traffic = Traffic(3, 1, 1, goodput={"ttft": 1000, "tpot": 150}, hourly_price=0.9)
    result = figures(outcomes, traffic)
    expected = {
        "completed": 2,
        "failed": 1,
        "duration": 4,
        "max_concurrent_requests": 2,
        "request_throughput": 0.5,
        "request_goodput": 0.25,
        "output_throughput": 5,
        "total_token_throughput": 12.5,
        "mean_ttft_ms": 600,
        "mean_tpot_ms": 150,
        "std_tpot_ms": 50,
        "median_itl_ms": 400,
        "p90_e2el_ms": 2800,
        "cost_per_million_output_tokens": 50,
    }
    assert {key: result[key] for key in expected} == pytest.approx(expected)
    assert result["errors"] == {"HTTP 500": 1}


def test_tokens_are_counted_from_usage_and_prompts_never_repeat(tool, mock):
    stages = ["--max-concurrency", 1, "--max-concurrency", 2]
    for _ in range(2):
        assert tool("bench", "serve", mock.url, "--num-prompts", 4, *stages) == 0
    assert [result["total_output_tokens"] for result in tool.results] == [28, 28]
    assert len({body["prompt"] for body in mock.bodies}) == 2 * (1 + 4 + 4)
    assert mock.bodies[0]["model"] == "tiny" and mock.bodies[0]["ignore_eos"]
    assert "TPOT = (E2EL - TTFT) / (output tokens - 1)" in tool.output


def test_concurrency_is_reached_and_not_exceeded(tool, mock):
    arrived = []
    mock.before_reply = threading.Barrier(3, lambda: arrived.append(len(mock.bodies)), 60).wait
    options = ["--num-prompts", 9, "--max-concurrency", 3, "--num-warmups", 0]
    assert tool("bench", "serve", mock.url, *options) == 0
    assert arrived == [3, 6, 9]


def test_a_rate_does_not_wait_for_replies(tool, mock):
    mock.before_reply = threading.Barrier(12, timeout=60).wait
    options = ["--num-prompts", 12, "--request-rate", 200, "--num-warmups", 0]
    assert tool("bench", "serve", mock.url, *options) == 0
    assert tool.results[0]["completed"] == 12


@pytest.mark.parametrize(
    "status, events, reason",
    [
        (503, [], "HTTP 503"),
        (200, [TEXT, {"error": {"message": "lost"}}], "reported an error"),
        (200, [TEXT], "no finish_reason"),
        (200, [TEXT, FINISH], "no usage"),
        (200, [["a list"]], "not an OpenAI stream"),
    ],
)
def test_a_bad_reply_is_a_failure_with_its_reason(tool, mock, status, events, reason):
    mock.status, mock.events = status, events
    assert tool("bench", "serve", mock.url, "--num-prompts", 2, "--num-warmups", 0) == 1
    assert (tool.results[0]["completed"], tool.results[0]["failed"]) == (0, 2)
    assert "2 failed at concurrency 8: " in tool.output and reason in tool.output


def test_a_server_that_refuses_or_never_answers_ends_the_run_at_once(tool):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        options = [f"http://127.0.0.1:{silent.getsockname()[1]}/v1", "--model", "m"]
        with pytest.raises(SetupError, match=r"warm-up request .* Cannot connect"):
            tool("bench", "serve", *options)
        silent.listen()
        with pytest.raises(SetupError, match=r"no complete reply within 0\.1 s"):
            tool("bench", "serve", *options, "--timeout", 0.1)


def test_an_interrupted_stage_keeps_its_finished_requests(tool, mock):
    released = threading.Event()

    def interrupt_the_third():
        if len(mock.bodies) == 3:
            os.kill(os.getpid(), signal.SIGINT)
            released.wait(60)

    mock.before_reply = interrupt_the_third
    status = tool("bench", "serve", mock.url, "--max-concurrency", 1, "--num-warmups", 0)
    released.set()
    assert status == 130 and not tool.report["complete"]
    assert (tool.results[0]["completed"], tool.results[0]["failed"]) == (2, 0)


def test_a_key_is_sent_only_when_asked_for_and_never_reported(tool, mock, monkeypatch):
    monkeypatch.setenv("INF2SERVE_API_KEY", "sesame")
    assert tool("bench", "serve", mock.url, "--num-prompts", 1) == 0
    assert mock.keys == {None}
    tool("bench", "serve", mock.url, "--num-prompts", 1, "--api-key-env", "INF2SERVE_API_KEY")
    assert "Bearer sesame" in mock.keys
    assert "sesame" not in tool.output + tool.json_path.read_text()


@pytest.mark.parametrize(
    "path, options, message",
    [
        ("/completions", [], "Give the base URL"),
        ("?key=1", [], "must be a base URL"),
        ("", ["--goodput", "ttft=5"], "takes ttft:MS"),
        ("", ["--sweep", "--request-rate", 2], "chooses the stages"),
        ("", ["--max-turns", 2], "needs --dataset"),
        ("", ["--burstiness", 2], "needs --request-rate"),
        ("", ["--api-key-env", "INF2SERVE_UNSET"], "variable that is set"),
    ],
)
def test_bad_options_send_nothing(tool, mock, path, options, message):
    with pytest.raises(SetupError, match=message):
        tool("bench", "serve", mock.url + path, *options)
    assert not mock.bodies


@pytest.mark.parametrize("url", ["127.0.0.1:8080/v1", "http://127.0.0.1:99999", "http://[::1/v1"])
def test_a_malformed_url_is_refused(url):
    with pytest.raises(SetupError, match="must be a base URL"):
        base_url(url)


def replay(tool, mock, name, text, *options):
    (tool.folder / name).write_bytes(text.encode("utf-8-sig"))
    options = ["--dataset", tool.folder / name, "--num-warmups", 0, *options]
    return tool("bench", "serve", mock.url, "--max-concurrency", 1, *options)


def chat(*texts, role="role", content="content", roles=("user", "assistant")):
    return [{role: roles[index % 2], content: text} for index, text in enumerate(texts)]


SHAREGPT = chat("cut", "q1", "a1", "q2", "a2", role="from", content="value", roles=("gpt", "Human"))
TURNS = [chat("q1"), chat("q1", "several tokens" * 2, "q2")]
BATCH_LINE = {"custom_id": "a", "body": {"model": "other", "messages": chat("q1", "a1", "q2")}}


@pytest.mark.parametrize(
    "name, text, expected",
    [
        ("a.txt", '[INST] é\r\n\r\n{"b": 1}', ["[INST] é", '{"b": 1}']),
        ("a.jsonl", '{"prompt": "p", "id": 1}', ["p"]),
        ("a.jsonl", json.dumps({"messages": chat("q1", "a1", "q2")}), TURNS),
        ("a.json", json.dumps([{"conversations": x} for x in ([], SHAREGPT)], indent=1), TURNS),
        ("a.jsonl", json.dumps(BATCH_LINE), [chat("q1", "a1", "q2")]),
    ],
)
def test_a_users_file_is_replayed_with_the_servers_own_replies(tool, mock, name, text, expected):
    assert replay(tool, mock, name, text) == 0
    assert [body.get("prompt") or body["messages"] for body in mock.bodies] == expected
    for body in mock.bodies:
        assert body["model"] == "tiny" and not body.keys() & {"id", "ignore_eos"}


def test_options_overrule_the_file_and_no_pass_shares_a_cache(tool, mock):
    text = json.dumps({"messages": chat("q1", "a1", "q2"), "max_tokens": 9, "temperature": 0.5})
    options = ["--num-prompts", 2, "--max-concurrency", 1, "--output-len", 3]
    assert replay(tool, mock, "a.jsonl", text, *options) == 0
    salts = [body["cache_salt"] for body in mock.bodies]
    assert salts[::2] == salts[1::2] and len(set(salts)) == 4
    assert {(body["max_tokens"], body["temperature"]) for body in mock.bodies} == {(3, 0.5)}


def test_an_entrys_own_options_are_sent_and_the_others_named(tool, mock):
    options = {"min_tokens": 2, "stop_token_ids": [5], "ignore_eos": True, "typical_p": 0.5}
    entry = {"prompt": "p", "system": "s", "Max_New_Tokens": 4, "label": 1} | options
    assert replay(tool, mock, "a.jsonl", json.dumps(entry)) == 0
    [body] = mock.bodies
    messages = chat("s", "p", roles=("system", "user"))
    assert body.items() >= (options | {"max_tokens": 4, "messages": messages}).items()
    assert "Keys that are not sent: 'label'" in tool.log

    line = {"body": {"prompt": "p", "max_new_tokens": 4, "ignore_eos": True}}
    assert replay(tool, mock, "a.jsonl", json.dumps(line), "--no-ignore-eos") == 0
    assert not mock.bodies[1].keys() & {"max_tokens", "ignore_eos"}


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning"])
def test_thinking_is_timed_as_text_but_is_no_part_of_the_reply(tool, mock, key):
    mock.events[:2] = [{"choices": [{"delta": {key: "Hm."}}]}] * 2
    assert replay(tool, mock, "a.jsonl", json.dumps({"messages": chat("q1", "a1", "q2")})) == 0
    assert tool.results[0]["mean_itl_ms"] is not None and "Hm." not in str(mock.bodies)


def test_a_first_entry_that_is_refused_is_one_failure(tool, mock):
    mock.before_reply = lambda: setattr(mock, "status", int(mock.bodies[-1]["prompt"]))
    assert replay(tool, mock, "a.txt", "400\n200", "--num-warmups", 1) == 1
    assert (tool.results[0]["completed"], tool.results[0]["failed"]) == (1, 1)


def test_the_report_never_replaces_the_prompts(tool, mock):
    prompts = tool.folder / "mine.json"
    prompts.write_text('["p"]')
    with pytest.raises(SetupError, match="would replace"):
        tool("bench", "serve", mock.url, "--dataset", prompts, "--json", prompts, json=False)
    assert prompts.read_text() == '["p"]'


def test_a_failed_turn_ends_its_chat(tool, mock):
    mock.status = 400
    assert replay(tool, mock, "a.jsonl", json.dumps({"conversations": SHAREGPT})) == 1
    assert (tool.results[0]["failed"], tool.results[0]["unsent"]) == (1, 1)


@pytest.mark.parametrize(
    "text, message",
    [("Hello", r"line 1: .*\*\.txt"), ('"a"\n\n{"messages": [1]}', "line 3: each message needs")],
)
def test_a_bad_file_names_its_line(tool, mock, text, message):
    with pytest.raises(SetupError, match=message):
        replay(tool, mock, "a.jsonl", text)


def test_a_sweep_ends_when_two_doublings_gain_little():
    stages, speeds = [], {1: 10, 2: 10, 4: 30, 8: 31, 16: 32}
    for pace in sweep(stages, 64):
        stages.append({"completed": 1, "output_throughput": speeds.pop(pace.max_concurrency)})
    assert not speeds


def test_a_root_url_is_swept_and_charted_with_its_cached_tokens(tool, mock):
    root, mock.models = f"http://127.0.0.1:{mock.server_port}", [{"id": "a"}, {"id": "b"}]
    with pytest.raises(SetupError, match="choose one with --model"):
        tool("bench", "serve", root)
    mock.models[1]["parent"] = "a"
    usage = USAGE["usage"] | {"prompt_tokens_details": {"cached_tokens": 4}}
    mock.events[-1] = {"usage": usage}
    assert tool("bench", "serve", root, "--sweep", "--num-prompts", 2) == 0
    stages = [(each["max_concurrency"], each["cached_percent"]) for each in tool.results]
    assert stages == [(1, 80), (2, 80)] and mock.bodies[0]["model"] == "a"
    assert tool("bench", "chart", tool.json_path, "--charts", tool.folder, json=False) == 0
    assert (tool.folder / "load.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.server
def test_both_routes_of_a_real_server(tool, checkpoints, tmp_path):
    config = {"handler": {"operators": "reference", "batch_size": 2}}
    with serve(make_archive(tmp_path / "tiny", checkpoints["llama"], config)) as server:
        for route in ([], ["--chat"]):
            sizes = ["--num-prompts", 5, "--input-len", 8, "--output-len", 20]
            assert tool("bench", "serve", server.openai_url(), *sizes, *route) == 0
            assert tool.results[0]["total_output_tokens"] == 100
