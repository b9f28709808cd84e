"""The types of TGI's router."""

from statistics import fmean

import pytest

from inf2serve.runners.base import Output
from tests.clients.samples import HI
from tests.support.runners import StandIn


def generate(app, path="generate", **parameters):
    return app.send({"inputs": "Hi", "parameters": {"max_new_tokens": 6} | parameters}, path)


@pytest.fixture(scope="module")
def random_app(make_app):
    return make_app(StandIn)


def test_the_root_answers_with_a_list_or_a_stream(app):
    body = {"inputs": "Hi", "options": {"wait_for_model": True}}
    assert app.send(body, "compat_generate").json == [{"generated_text": "ok"}]
    events = app.send(body | {"stream": True}, "compat_generate").events
    assert [type(each["token"]["logprob"]) for each in events] == [float] * len(events)


@pytest.mark.parametrize(
    "grammar",
    [
        {"type": "json", "value": '{"const": 7}'},
        {"type": "json_object", "value": {"const": 7}},
        {"type": "json_schema", "value": {"name": "n", "schema": {"const": 7}}},
        {"type": "regex", "value": "7"},
    ],
)
def test_each_type_of_grammar_works_in_generate_and_in_chat(app, grammar):
    app.will_write("7")
    assert generate(app, grammar=grammar).json["generated_text"] == "7"
    reply = app.send({"messages": HI, "response_format": grammar}, "v1/chat/completions").json
    assert reply["choices"][0]["message"]["content"] == "7"


def test_best_of_ranks_its_sequences_and_each_seed_gives_its_text_again(random_app):
    best = generate(random_app, do_sample=True, best_of=4, details=True).json
    sequences = [best | best["details"], *best["details"]["best_of_sequences"]]
    means = [fmean(token["logprob"] for token in each["tokens"]) for each in sequences]
    assert len(set(means)) == 4 and means[0] == max(means)
    for each in sequences:
        again = generate(random_app, do_sample=True, seed=each["seed"]).json
        assert again["generated_text"] == each["generated_text"]
    assert generate(random_app, details=True, seed=1).json["details"]["seed"] is None


def test_the_older_name_of_stop(app):
    assert generate(app, stop_sequences=["k"]).json["generated_text"] == "o"


@pytest.mark.parametrize(
    ("path", "parameters", "field"),
    [
        ("generate", {"best_of": 2}, "best_of"),
        ("generate", {"watermark": True}, "watermark"),
        ("generate", {"grammar": {"type": "json", "value": "[1"}}, "grammar.value"),
        ("generate", {"grammar": {"type": "regex", "value": {}}}, "grammar"),
        ("generate_stream", {"best_of": 2, "do_sample": True}, "best_of"),
        ("generate_stream", {"decoder_input_details": True}, "decoder_input_details"),
    ],
)
def test_refusals(app, path, parameters, field):
    answer = generate(app, path, **parameters)
    assert answer.status == 422 and answer.refusal.startswith(f"{field}: ")


def test_a_device_without_logits_still_gives_the_details_that_clients_always_ask_for(make_app):
    class Drawing(StandIn):
        def step(self, rows):
            output = super().step(rows)
            return Output(output.reached, output.values.argmax(1))

    app = make_app(Drawing, library_top_k=8)
    details = generate(app, details=True).json["details"]
    assert [token["logprob"] for token in details["tokens"]] == [None] * 6
    assert generate(app, top_n_tokens=1).refusal.startswith("top_n_tokens")


def test_tokenize_places_each_token_in_the_text(app):
    text = "Hé 🦙 there"
    tokens = app.send({"inputs": text}, "tokenize").json
    assert [each["id"] for each in tokens] == app.tokenizer.encode(text)
    assert "".join(each["text"] for each in tokens) == text
    assert all(text.encode()[x["start"] : x["stop"]].decode() == x["text"] for x in tokens)
    assert app.send({"inputs": text, "parameters": {"truncate": 2}}, "tokenize").json == tokens[-2:]


def test_chat_tokenize_and_info(app):
    reply = app.send({"messages": HI}, "chat_tokenize").json
    assert "".join(each["text"] for each in reply["tokenize_response"]) == reply["templated_text"]
    info = app.send(b"", "info").json
    assert (info["max_input_tokens"], info["max_total_tokens"]) == (1000, 1200)
