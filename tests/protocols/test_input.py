import codecs
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inf2serve.errors import RequestError
from inf2serve.protocols import limits
from inf2serve.protocols.message import Message
from inf2serve.protocols.openai.chat_body import ChatBody
from inf2serve.protocols.openai.completions import CompletionBody
from inf2serve.protocols.routing import parse
from inf2serve.protocols.tgi import Parameters
from tests.support.runners import Scripted, StandIn

TEXT = "Café au lait,\nplease\n"
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture(scope="module")
def app(make_app):
    return make_app()


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        (TEXT.encode("utf-8-sig"), None),
        (TEXT.replace("\n", "\r\n").encode(), "text/plain"),
        (codecs.BOM_UTF16_LE + TEXT.replace("\n", "\r\n").encode("utf-16-le"), None),
        (codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), "text/plain; charset=utf-8"),
        (TEXT.encode("cp1252"), 'Text/Plain; Charset="Windows-1252"'),
    ],
)
def test_a_prompt_file_gives_the_clean_files_result(app, body, content_type):
    app.will_say("ok")
    headers = {"content_type": content_type} if content_type else {}
    assert app.send(body, **headers).text == app.send(TEXT.encode()).text == TEXT + "ok"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_json_file_may_have_a_bom(app, encoding):
    body = json.dumps({"prompt": "é", "stream": False, "max_tokens": "0"}).encode(encoding)
    assert app.send(body).json["text"] == "é"


def test_declared_text_is_a_prompt_even_if_it_looks_like_json(app):
    assert app.send(b'{"a"', content_type="text/plain").text.startswith('{"a"')


@pytest.mark.parametrize(
    ("body", "content_type", "cause"),
    [
        (b"", None, "empty"),
        (b"caf\xe9", None, "not valid utf-8 at byte 3"),
        ("Hi".encode("utf-16-le"), None, "UTF-16 with no BOM"),
        (b"Hi", "text/plain; charset=klingon", "'klingon' is unknown"),
        (b"", "application/x-www-form-urlencoded", "sent as a form"),
        (b'{"prompt": ', None, "not valid JSON"),
        (b"Hi", "application/json", "not valid JSON"),
        (b'["Hi"]', "application/json", "must be a JSON object"),
        (b'{"prompt": "\\ud800"}', None, "not valid JSON"),
        (b'{"prompt": "a", "top_p": NaN}', None, "not valid JSON"),
        (b'{"prompt": ' + b"[" * 100_000, None, "recursion limit"),
        (b"a" * (limits.BODY_BYTES + 1), None, "over the limit"),
        (b"a" * 100_000, None, "100000 characters. This model's maximum context length is 512"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_other_bytes_are_refused_with_the_cause(app, body, content_type, cause):
    headers = {"content_type": content_type} if content_type else {}
    assert cause in app.send(body, **headers).refusal["message"]


def tool(name="f", **function):
    return {"type": "function", "function": {"name": name, **function}}


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"text": "a"}, "prompt"),
        ({"prompt": 5}, "prompt"),
        ({"prompt": "a", "temprature": 1}, "temprature"),
        ({"prompt": "a", "temperature": -1}, "temperature"),
        ({"prompt": "a", "top_p": 1.5}, "top_p"),
        ({"prompt": "a", "max_tokens": True}, "max_tokens"),
        ({"prompt": "a", "max_tokens": 1, "max_new_tokens": 2}, "max_tokens"),
        ({"prompt": "a", "stop": ["a", ""]}, "stop.1"),
        ({"prompt": "a", "stop": ["a"] * 33}, "stop"),
        ({"prompt": "a", "stop": "a" * 1025}, "stop.0"),
        ({"prompt": "a", "logit_bias": {"384": 1}}, "logit_bias"),
        ({"prompt": "a", "logit_bias": {f"x{i}": 1 for i in range(1025)}}, "logit_bias"),
        ({"model": "m"}, "prompt"),
        ({"model": "m", "prompt": []}, "prompt"),
        ({"model": "m", "prompt": [1, "a"]}, "prompt"),
        ({"model": "m", "prompt": [1, 384]}, "prompt"),
        ({"model": "m", "prompt": [[1], [-1]]}, "prompt"),
        ({"model": "m", "prompt": "a", "n": 129}, "n"),
        ({"model": "m", "prompt": ["a"] * 65, "n": 2}, "prompt"),
        ({"model": "m", "prompt": "a", "suffix": "b"}, "suffix"),
        ({"model": "m", "prompt": "a", "n": 2, "best_of": 1}, "best_of"),
        ({"messages": []}, "messages"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages.0.content",
        ),
        (CHAT | {"top_logprobs": 2}, "top_logprobs"),
        (CHAT | {"modalities": ["audio"]}, "modalities"),
        (CHAT | {"tool_choice": "required"}, "tool_choice"),
        (CHAT | {"tools": [tool()], "tool_choice": tool("g")}, "tool_choice"),
        (CHAT | {"tools": [tool('a"b')]}, "tools.0.function.name"),
        (CHAT | {"tools": [tool(parameters={"type": "objct"}, strict=True)]}, "tools"),
        (CHAT | schema_format({"type": "array", "uniqueItems": True}), "response_format"),
        (CHAT | schema_format({"description": "a" * 200_000}), "response_format"),
        (CHAT | {"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        ({"inputs": "a", "parameters": {"watermark": True}}, "watermark"),
    ],
    ids=lambda value: repr(value)[:60],
)
def test_a_refusal_names_its_field(app, body, field):
    assert app.send(body).refusal["param"] == field


def test_a_prompt_over_the_limit_is_refused_with_both_numbers(make_app):
    app = make_app(runner=StandIn())
    for length, count in [(60, 4), (63, 1), (64, 0)]:
        reply = app.send({"model": "m", "prompt": [5] * length, "max_tokens": 100, "seed": 0}).json
        assert reply["usage"]["completion_tokens"] == count
        assert reply["choices"][0]["finish_reason"] == "length"
    message = app.send({"model": "m", "prompt": [5] * 65}).refusal["message"]
    assert "65 tokens. This model's maximum context length is 64 tokens" in message


def test_the_size_of_a_reply_is_bounded(make_app):
    app = make_app(runner=Scripted(max_length=4096))
    body = CHAT | {"n": 128, "logprobs": True, "top_logprobs": 20}
    assert app.send(body).refusal["param"] == "logprobs"


@pytest.mark.parametrize(
    "option",
    [
        {"seed": 1},
        {"min_p": 0.1},
        {"typical_p": 0.5},
        {"min_tokens": 2},
        {"top_k": 257},
        {"presence_penalty": 1},
        {"frequency_penalty": 1},
        {"repetition_penalty": 1.1},
        {"logit_bias": {"1": 1}},
        {"logprobs": True},
        {"response_format": {"type": "json_object"}},
        {"tools": [tool()]},
    ],
)
def test_a_device_that_samples_refuses_by_name_what_it_cannot_honour(make_app, option):
    assert (
        make_app(runner=Scripted(library_top_k=256)).send(CHAT | option).refusal["param"] in option
    )


def test_prompt_logprobs_are_refused_where_the_runner_has_none(make_app):
    app = make_app(runner=Scripted(prompt_logits=False))
    body = {"model": "m", "prompt": "a", "logprobs": 1}
    assert app.send(body | {"echo": True}).refusal["param"] == "logprobs"
    assert app.send(body).status == 200


def test_an_api_key_is_checked_before_anything_else(make_app):
    app = make_app()
    app.service.api_key = "sésame"
    for header in ["", "Bearer", "Bearer sésam", "Basic sésame"]:
        answer = app.send(b"{", authorization=header)
        assert (answer.status, answer.refusal["code"]) == (401, "invalid_api_key")
    assert app.send(b"Hi", authorization="bearer sésame").status == 200


NAMES = [*ChatBody.model_fields, *CompletionBody.model_fields, *Parameters.model_fields]
WORDS = ["role", "user", "content", "type", "text", "function", "name", "json_schema", "schema"]
words = st.sampled_from([*WORDS, "json", "value", "required", "$ref", "#", "5"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=6,
)
options = st.dictionaries(st.sampled_from(NAMES), values, max_size=2)
bodies = st.one_of(
    options.map(lambda extra: {"prompt": "a"} | extra),
    options.map(lambda extra: {"model": "m", "prompt": "a"} | extra),
    options.map(lambda extra: CHAT | extra),
    options.map(lambda extra: {"inputs": "a", "parameters": extra}),
    values.map(lambda value: CHAT | schema_format(value)),
    values.map(lambda value: {"messages": [value]}),
)


@given(
    st.binary() | bodies.map(lambda body: json.dumps(body).encode()),
    st.sampled_from(["application/json", "text/plain"]) | st.text().map("a/b; charset{}".format),
)
def test_any_bytes_give_requests_or_a_4xx(app, body, content_type):
    try:
        reply = parse(Message(body, {"content-type": content_type}), app.model)
    except RequestError as error:
        assert 400 <= error.status < 500
    else:
        assert reply.choices and all(choice.request.prompt for choice in reply.choices)


@given(bodies)
def test_whatever_is_accepted_is_answered(app, body):
    app.will_say("")
    assert app.send(body).status in (200, 400)
