import pytest

from inf2serve.errors import suggest
from tests.clients.samples import BODIES, HI


@pytest.mark.parametrize("text", ["q" * 1100, "q" * 100_000], ids=["tokens", "characters"])
def test_a_prompt_that_is_too_long_in_each_shape(app, text):
    answers = {path: app.send(make(text), path) for path, make in BODIES.items()}
    for answer in answers.values():
        assert "prompt is too long" in answer.text
        assert "This model's maximum context length is 1000 tokens" in answer.text
    fields = {
        "v1/chat/completions": "messages",
        "v1/completions": "prompt",
        "v1/responses": "input",
    }
    for path, field in fields.items():
        error = answers[path].refusal
        assert (error["code"], error["param"]) == ("context_length_exceeded", field)
    anthropic, tgi = answers["v1/messages"], answers["generate"]
    assert (anthropic.status, anthropic.json["type"]) == (400, "error")
    assert anthropic.refusal["type"] == "invalid_request_error"
    assert (tgi.status, tgi.json["error_type"], type(tgi.refusal)) == (422, "validation", str)


def test_where_the_body_chooses_an_error_suits_the_clients_of_both_openai_and_tgi(app):
    answer = app.send({"inputs": "a", "parameters": {"top_p": 2}}, "invocations")
    assert (answer.status, answer.json["error_type"]) == (400, "validation")
    assert answer.refusal["param"] == "parameters.top_p"


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ({}, "missing_required_parameter"),
        ({"messages": HI, "colour": 1}, "unknown_parameter"),
        ({"messages": HI, "use_beam_search": True}, "unsupported_parameter"),
        ({"messages": HI, "documents": [{"text": "a"}]}, "unsupported_parameter"),
        ({"messages": HI, "reasoning_effort": "low"}, "unsupported_parameter"),
        ({"messages": HI, "model": "nope"}, "model_not_found"),
    ],
)
def test_codes(app, body, code):
    assert app.send(body, "v1/chat/completions").refusal["code"] == code


TOOLS = [{"function": {"name": "a"}}, {"function": {"name": "b", "descripton": "c"}}]


@pytest.mark.parametrize(
    ("path", "fields", "start"),
    [
        (
            "v1/chat/completions",
            {"tools": TOOLS},
            "descripton: unknown field in tools.1.function; did you mean description?",
        ),
        ("v1/chat/completions", {"tool_choice": {"a": 1}}, "a: unknown field in tool_choice"),
        ("v1/responses", {"tools": [{"async": True}]}, "async: not supported in tools.0"),
        ("v1/messages", {"messages": [{"text": "a"}]}, "text: unknown field in messages.0"),
        ("generate", {"parameters": {"watermark": True}}, "watermark: not supported in parameters"),
    ],
)
def test_a_refused_field_is_named_with_its_place(app, path, fields, start):
    assert f'"{start}' in app.send(BODIES[path]("Hi") | fields, path).text


@pytest.mark.parametrize(
    ("path", "field"),
    [("v1/chat/completions", "messages"), ("v1/messages", "messages"), ("v1/responses", "input")],
)
def test_no_message_is_read_past_the_first_bad_one(app, path, field):
    messages = [{"role": 7, "content": "a"}, {"x": 1}]
    assert f'"{field}.0.role: ' in app.send(BODIES[path]("Hi") | {field: messages}, path).text


def test_what_changes_no_answer_is_accepted(app):
    idle = {
        "store": True,
        "service_tier": "flex",
        "metadata": {"run": 1},
        "prompt_cache_retention": "24h",
        "prediction": {"type": "content", "content": "no"},
        "stream_options": {"include_obfuscation": True},
        "reasoning_effort": "medium",
        "logit_bias": [],
        "best_of": 1,
        "use_beam_search": False,
        "request_id": "7",
    }
    reply = app.send({"messages": HI} | idle, "v1/chat/completions").json
    assert reply["choices"][0]["message"]["content"] == "ok"


def test_the_prompt_files_of_torchserves_examples_are_accepted(app):
    answer = app.send({"prompt": "Hi", "streaming": False})
    assert (answer.content_type, answer.json["text"]) == ("application/json", "Hiok")


KNOWN = ["max_tokens", "max_new_tokens", "top_k", "stop", "seed", "temperature", "minWorkers"]


@pytest.mark.parametrize(
    "word", ["min_tokens", "min_new_tokens", "top_a", "store", "maxWorkers", "max_time", "n", ""]
)
def test_another_option_is_not_taken_for_a_slip(word):
    assert suggest(word, KNOWN) == ""


@pytest.mark.parametrize(
    ("word", "name"),
    [
        ("max_token", "max_tokens"),
        ("maxTokens", "max_tokens"),
        ("mxa_tokens", "max_tokens"),
        ("topk", "top_k"),
        ("Temprature", "temperature"),
        ("sed", "seed"),
        ("min-workers", "minWorkers"),
    ],
)
def test_a_slip_gets_a_suggestion(word, name):
    assert suggest(word, KNOWN) == f"; did you mean {name}?"


@pytest.mark.parametrize("path", BODIES)
def test_the_model_field_picks_an_adapter_on_each_route(app, path):
    body = BODIES[path]("Hi")
    for name, adapter in [("sql", 1), ("tiny", 0), ("http://localhost:8080", 0)]:
        assert (app.send(body | {"model": name}, path).status, app.runner.adapter) == (200, adapter)
    assert app.send(body | {"model": "sqll"}, path).status == 404


def test_anthropics_header_carries_the_key(app, monkeypatch):
    monkeypatch.setattr(app.service, "api_key", "secret")
    assert app.send({"messages": HI}, "v1/messages", x_api_key="secret").status == 200
    answer = app.send({"messages": HI}, "v1/messages", x_api_key="guess")
    assert (answer.status, answer.refusal["type"]) == (401, "authentication_error")


def test_the_id_that_a_model_was_loaded_by_is_a_name_for_it(app, monkeypatch):
    monkeypatch.setattr(app.model, "source", "org/Tiny")
    reply = app.send({"messages": HI, "model": "org/Tiny"}, "v1/chat/completions")
    assert (reply.status, app.runner.adapter) == (200, 0)
