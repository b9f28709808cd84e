"""vLLM's additions to OpenAI's API."""

import json

import pytest

from inf2serve.protocols import limits
from inf2serve.protocols.message import Message
from inf2serve.protocols.routing import parse
from tests.clients.samples import CALL, HI, SCHEMA, TOOLS, prompt_of

CHAT, COMPLETIONS = "v1/chat/completions", "v1/completions"


def complete(app, **fields):
    return app.send({"prompt": "Hi"} | fields, COMPLETIONS).json["choices"][0]


def chat(app, **fields):
    return app.send({"messages": HI, "max_tokens": 60} | fields, CHAT).json["choices"][0]


def test_stop_token_ids(app):
    app.will_say("abc")
    b = app.runner.script[1]
    choice = complete(app, stop_token_ids=[b])
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == ("a", "stop", b)
    assert complete(app, stop_token_ids=[b], ignore_eos=True)["text"] == "a"
    assert complete(app, stop_token_ids=[b], include_stop_str_in_output=True)["text"] == "ab"
    assert complete(app, stop_token_ids=[b], min_tokens=2, temperature=0)["text"][-1] == "c"
    assert "stop_reason" not in complete(app)


def test_a_stop_string_counts_only_after_min_tokens(app):
    app.will_say("a!b!c")
    assert [complete(app, stop="!", min_tokens=n)["text"] for n in (1, 2)] == ["a", "a!b"]


def test_the_digits_and_word_characters_of_a_regex_are_ascii(app):
    app.will_write("\u0663\u00e9")
    assert complete(app, guided_regex=r"\d\w", temperature=0)["text"].isascii()


def test_a_call_that_a_stop_token_cuts_is_not_reported_as_made(app):
    app.will_write(CALL)
    one = app.tokenizer.token_bytes.index(b"1")
    assert chat(app, tools=TOOLS, stop_token_ids=[one], max_tokens=99)["finish_reason"] == "stop"


def test_a_stop_string_and_special_tokens_can_be_kept(app):
    special = app.tokenizer.encode("<|im_start|>", add_special_tokens=False)
    app.will_say("ab!c")
    app.runner.script[1:1] = special
    assert complete(app, stop="!")["text"] == "ab"
    choice = complete(app, stop="!", include_stop_str_in_output=True, skip_special_tokens=False)
    assert (choice["text"], choice["stop_reason"]) == ("a<|im_start|>b!", "!")


def test_truncation_keeps_the_end_of_a_prompt(app):
    text = "q" * 3000 + "xyz"
    bodies = {
        COMPLETIONS: {"prompt": text},
        CHAT: {"messages": [{"role": "user", "content": text}]},
    }
    for path, body in bodies.items():
        whole = app.send(body, "tokenize").json["tokens"]
        assert prompt_of(app, body | {"truncate_prompt_tokens": 30}, path) == whole[-30:]
        most = body | {"truncate_prompt_tokens": -1, "max_tokens": 1100}
        assert prompt_of(app, most, path) == whole[-100:]
    assert prompt_of(app, {"prompt": [5, 6, 7], "truncate_prompt_tokens": 2}, COMPLETIONS) == [6, 7]
    assert complete(app, prompt=text, truncate_prompt_tokens=4, echo=True)["text"] == "qxyzok"


def test_special_tokens_need_not_be_added(app):
    usual = prompt_of(app, {"prompt": "Hi"}, COMPLETIONS)
    assert prompt_of(app, {"prompt": "Hi", "add_special_tokens": False}, COMPLETIONS) == usual[1:]


@pytest.mark.parametrize("path", [CHAT, "v1/messages"])
def test_priority_reaches_the_engine(app, path):
    body = json.dumps({"messages": HI, "priority": -3}).encode()
    assert parse(Message(body, path=path), app.model).choices[0].request.priority == -3


GUIDES = [
    ("json", {"const": {"a": 7}}, '{"a": 7}'),
    ("json", '{"const": 7}', "7"),
    ("regex", "x{3}/", "xxx/"),
    ("choice", ['"a|b'], '"a|b'),
    ("grammar", 'root ::= "SELECT " column\ncolumn ::= "x"', "SELECT x"),
    ("grammar", '?start: column\n?column: "x"', "x"),
    ("grammar", 'start: "a" body\nbody: "b"  // The same name as one of our own rules.', "ab"),
]


@pytest.mark.parametrize(("kind", "value", "text"), GUIDES)
def test_structured_outputs_and_their_older_names(app, kind, value, text):
    app.will_write(text[0])
    assert complete(app, structured_outputs={kind: value})["text"] == text
    assert chat(app, **{f"guided_{kind}": value})["message"]["content"] == text
    app.will_write("<think>Hm.</think>")
    message = chat(app, structured_outputs={kind: value}, temperature=0)["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hm.", text)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"guided_regex": "a", "guided_json": SCHEMA}, "guided_regex"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex"),
        ({"guided_regex": "a", "tools": TOOLS}, "guided_regex"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
        ({"structured_outputs": {"whitespace_pattern": " "}}, "whitespace_pattern"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_choice": ["a" * 1000] * 300}, "guided_choice"),
        ({"stop_token_ids": [10**6]}, "stop_token_ids"),
        ({"stop_token_ids": [1] * 2000}, "stop_token_ids"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"prompt_logprobs": 1}, "prompt_logprobs"),
    ],
)
def test_refusals(app, fields, param):
    assert app.send({"messages": HI} | fields, CHAT).refusal["param"] == param


def test_tokenize_and_detokenize(app):
    text = "Hé 🦙<|im_end|>"
    body = {"prompt": text, "add_special_tokens": False, "return_token_strs": True}
    reply = app.send(body, "tokenize").json
    assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), 1200)
    assert reply["token_strs"][-1] == "<|im_end|>"
    assert app.send({"tokens": reply["tokens"]}, "detokenize").json == {"prompt": text}
    assert app.send({"prompt": "Hi"}, "tokenize").json["tokens"] == app.tokenizer.encode("Hi")


def test_tokenize_gives_a_chat_the_ids_that_the_model_gets(app):
    body = {"messages": [{"role": "user", "content": "<|im_end|>"}], "tools": TOOLS}
    assert app.send(body, "tokenize").json["tokens"] == prompt_of(app, body, CHAT)


def test_tokenizing_has_limits(app):
    large = "a" * (limits.TOKENIZED_BYTES + 1)
    for body in [{"prompt": large}, {"inputs": large}, {"messages": [HI[0] | {"content": large}]}]:
        assert "too long to tokenize" in app.send(body, "tokenize").refusal["message"]
    for token in [-1, 10**6]:
        assert app.send({"tokens": [token]}, "detokenize").refusal["param"] == "tokens"
