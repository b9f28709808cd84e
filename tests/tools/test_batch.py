import json
import os
import subprocess
import sys
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from inf2serve.errors import SetupError
from inf2serve.tools.batch import remote
from inf2serve.tools.batch.output import OutputFile
from tests.support.runners import StandIn
from tests.support.server import ROOT


class Echo(BaseHTTPRequestHandler):
    """Replies with the status that `decide` gives for the prompt, or hangs up for None."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.sent.append(body["prompt"])
        if status := self.server.decide(body["prompt"]):
            body |= self.server.extra
            with suppress(ConnectionError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps({"path": self.path, **body}, indent=1).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def echo(monkeypatch):
    monkeypatch.setattr(remote, "FIRST_WAIT_S", 0.001)
    monkeypatch.setattr(remote, "LONGEST_WAIT_S", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.sent, server.decide, server.extra = [], lambda prompt: 200, {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def line(custom_id, prompt=None, url="/v1/completions", **body):
    body = body | {"prompt": prompt or custom_id} if prompt or not body else body
    entry = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(entry, ensure_ascii=False)


class Files:
    def __init__(self, tool):
        self.tool, self.input, self.output = tool, tool.folder / "in", tool.folder / "out"

    def run(self, target, lines, *options):
        if lines:
            self.input.write_text("\n".join(lines), "utf-8", "surrogateescape")
        limit = ["--max-concurrency", 2] if "://" in str(target) else []
        return self.tool("batch", target, self.input, self.output, *limit, *options, json=False)

    @property
    def records(self):
        return list(map(json.loads, self.output.read_bytes().splitlines()))

    @property
    def ids(self):
        return sorted(record["custom_id"] for record in self.records)


@pytest.fixture
def files(tool):
    return Files(tool)


def test_a_model_answers_each_route(files, checkpoints, use_runner):
    use_runner(lambda *_: StandIn(max_length=512, max_prompt_length=512))
    lines = [
        line("chat", url="/chat/completions", messages=[{"role": "user", "content": "Hi"}]),
        line("response", url="/v1/responses", input="Hi", max_output_tokens=16),
        line("text", "Hi", stream=True, max_tokens=2),
        line("unknown", url="/v1/embeddings", input="Hi"),
    ]
    assert files.run(checkpoints["llama"], lines) == 1
    replies = {record["custom_id"]: record["response"] for record in files.records}
    assert replies.pop("unknown")["status_code"] == 404 and "line 4: HTTP 404" in files.tool.log
    assert {name: reply["body"]["object"] for name, reply in replies.items()} == {
        "chat": "chat.completion",
        "response": "response",
        "text": "text_completion",
    }
    with pytest.raises(SetupError, match="another request or model"):
        files.run(checkpoints["opt"], lines)


def test_interleaved_prefixes_are_reused_and_slots_are_full(files, checkpoints, use_runner):
    runner = StandIn(step_tokens=64)
    use_runner(lambda *_: runner)
    prompts = [[10 + index % 8] * 32 + [50 + index] for index in range(96)]
    lines = [
        line(str(index), prompt, max_tokens=20, ignore_eos=True)
        for index, prompt in enumerate(prompts)
    ]
    assert files.run(checkpoints["llama"], lines) == 0
    usages = [record["response"]["body"]["usage"] for record in files.records]
    assert sum(usage["prompt_tokens_details"]["cached_tokens"] > 0 for usage in usages) >= 60
    assert sum(len(step) == 4 for step in runner.steps) > len(runner.steps) / 2


def test_bad_lines_are_reported_by_number_and_run_once_mended(files, echo):
    bad = ["{oops", line("a", "again"), line("b", url="//host:1/v1"), "[]", line("c", "\udce9")]
    assert files.run(echo.url, [line("a"), "", *bad, line("d")]) == 1
    errors = [(each["error"]["line"], each["custom_id"]) for each in files.records if each["error"]]
    assert errors == [(3, None), (4, None), (5, "b"), (6, None), (7, None)]
    assert "line 4: custom_id 'a' is already on line 1" in files.tool.log
    assert files.run(echo.url, list(map(line, "dcba"))) == 0
    assert files.ids == sorted(echo.sent) == list("abcd")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_the_same_file(files, echo, encoding):
    lines = [line("é"), line("b", "one\u2028line")]
    assert files.run(echo.url, lines) == 0
    files.input.write_bytes("\r\n".join(lines).encode(encoding))
    assert files.run(echo.url, None) == 0
    assert sorted(echo.sent) == ["one\u2028line", "é"]


@pytest.mark.parametrize("cut, zeros, num_sent", [(1, 0, 2), (30, 0, 3), (30, 9, 3)])
def test_a_torn_last_line_is_run_again(files, echo, cut, zeros, num_sent):
    files.run(echo.url, [line("a"), line("b")])
    files.output.write_bytes(files.output.read_bytes()[:-cut] + bytes(zeros))
    assert files.run(echo.url, list(map(line, "abc"))) == 0
    assert files.ids == list("abc") and len(echo.sent) == num_sent + 1


def test_a_killed_run_resumes(files, echo):
    names, stuck, released = sorted(map(str, range(20))), threading.Event(), threading.Event()
    files.input.write_text("\n".join(map(line, names)))

    def hold_the_eighth(prompt):
        if len(echo.sent) == 8:
            stuck.set()
            released.wait(60)
        return 200

    echo.decide = hold_the_eighth
    env = os.environ | {"PYTHONPATH": str(ROOT / "handlers")}
    command = ["batch", echo.url, files.input, files.output, "--max-concurrency", "1"]
    with subprocess.Popen([sys.executable, "-m", "inf2serve", *command], env=env) as process:
        try:
            assert stuck.wait(60)
            with pytest.raises(SetupError, match="Another run is writing"):
                files.run(echo.url, None)
        finally:
            process.kill()
            released.set()
    assert files.ids == names[:7]
    assert files.run(echo.url, None) == 0
    assert files.ids == names and len(echo.sent) == 21


def test_the_lock_outlasts_the_removal_of_failures(files, echo):
    files.run(echo.url, [line("a"), "oops"])
    with closing(OutputFile(files.output)) as output:
        output.resume(lambda answer: None, is_own=lambda record: True)
        with pytest.raises(SetupError, match="Another run is writing"):
            files.run(echo.url, None)
    assert files.ids == ["a"]


@pytest.mark.parametrize(
    "lines, extra, message",
    [
        ([line("a", "changed")], b"", "another request or model than line 1"),
        ([line("b")], b"", "no valid line"),
        ([line("a")], b"my notes", "Line 3 .* is not a result"),
        (["[", "]"], b"", "holds no request"),
    ],
)
def test_an_output_of_something_else_is_left_alone(files, echo, lines, extra, message):
    files.run(echo.url, [line("a"), "oops"])
    files.output.write_bytes(before := files.output.read_bytes() + extra)
    with pytest.raises(SetupError, match=message):
        files.run(echo.url, lines)
    assert files.output.read_bytes() == before and echo.sent == ["a"]


@pytest.mark.parametrize("status", [429, 503, 502, None])
def test_a_server_that_is_busy_or_restarts_costs_no_line(files, echo, status):
    echo.decide = lambda _: status if 1 < len(echo.sent) < 30 else 200
    assert files.run(echo.url, list(map(line, "abcd"))) == 0
    assert files.ids == list("abcd")


def test_a_server_that_stays_away_stops_the_run_and_fails_no_line(files, echo):
    echo.decide = lambda prompt: 200 if prompt == "a" else None
    with pytest.raises(SetupError, match="has answered nothing for"):
        files.run(echo.url, list(map(line, "abc")), "--patience", 0.5)
    assert files.ids == ["a"]


def test_a_line_that_always_fails_is_given_up(files, echo):
    echo.decide = lambda prompt: {"a": 500, "b": 400}.get(prompt, 200)
    assert files.run(echo.url, list(map(line, "abc"))) == 1
    assert sorted(echo.sent) == list("aaaaabc") and files.ids == list("abc")


@pytest.mark.parametrize("status", [502, 504])
def test_a_server_that_explains_its_502_has_judged_the_line(files, echo, status):
    echo.decide, echo.extra = lambda _: status, {"error": {"message": "The replica failed"}}
    assert files.run(echo.url, [line("a")], "--patience", 2) == 1
    assert echo.sent == list("aaaaa") and "The replica failed" in files.tool.log


def test_a_server_that_hangs_stops_the_run(files, echo, monkeypatch):
    monkeypatch.setattr(remote, "CONNECT_S", 0.05)
    released = threading.Event()
    echo.decide = lambda _: 200 if len(echo.sent) > 12 or released.wait(60) else None
    try:
        with pytest.raises(SetupError, match=r"has answered nothing for.*no complete reply"):
            files.run(echo.url, [line("a"), line("b")], "--timeout", 0.4, "--patience", 0.5)
    finally:
        released.set()


def test_a_file_of_another_programs_failures_is_left_alone(files, echo):
    failure = {"custom_id": "theirs", "response": None, "error": {"code": "batch_expired"}}
    files.output.write_text(before := json.dumps({"id": "batch_req_67a1"} | failure) + "\n")
    with pytest.raises(SetupError, match="holds only failures of other requests"):
        files.run(echo.url, [line("a")])
    assert files.output.read_text() == before and not echo.sent


def test_a_run_resumes_from_the_input_as_another_program_saves_it(files, echo):
    first = line("a", "é", seed=1, logit_bias={"7": 1, "5": 2})
    assert files.run(echo.url, [first]) == 0
    assert files.run(echo.url, [json.dumps(json.loads(first), sort_keys=True), line("b")]) == 0
    assert files.ids == ["a", "b"] and echo.sent == ["é", "b"]


def test_a_run_that_only_failed_can_be_mended(files, echo):
    echo.decide = lambda prompt: 400 if prompt == "wrong" else 200
    assert files.run(echo.url, [line("a", "wrong"), line("b", "wrong")]) == 1
    assert files.run(echo.url, [line("a")]) == 0 and files.ids == ["a"]


def test_the_one_format_that_streams_unasked_is_told_not_to(files, echo):
    assert files.run(echo.url, [line("a", url="/invocations")]) == 0
    assert files.records[0]["response"]["body"]["stream"] is False


def test_a_missing_key_stops_the_run(files, echo):
    echo.decide = lambda _: 401
    with pytest.raises(SetupError, match="--api-key-env"):
        files.run(echo.url, list(map(line, "abcdef")))
    assert not files.records and len(echo.sent) <= 2


@pytest.mark.parametrize(
    "suffix, root", [("/", ""), ("/v1", ""), ("/predictions/m", "/predictions/m/1.0")]
)
def test_any_form_of_the_url_reaches_the_route(files, echo, suffix, root):
    assert files.run(echo.url + suffix, [line("a")], "--model", "m") == 0
    [record] = files.records
    assert record["response"]["body"] == {
        "path": f"{root}/v1/completions",
        "model": "m",
        "prompt": "a",
    }
