"""OpenAI's Responses API. Replies are checked against the types of OpenAI's own client."""

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.clients.samples import (
    CALL,
    EVERYTHING,
    HISTORY,
    SCHEMA,
    TOOLS,
    named_events,
    prompt_of,
)

PATH = "v1/responses"
BODY = {"input": "Hi", "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}]}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def respond(app, body):
    return Response.model_validate(app.send(body, PATH).json)


def summary(response):
    return [
        (item.type, item.arguments if item.type == "function_call" else item.content[0].text)
        for item in response.output
    ]


def test_a_stream_builds_the_whole_response(app):
    app.will_write(EVERYTHING)
    whole = respond(app, BODY)
    assert summary(whole) == [
        ("reasoning", "Hm."),
        ("message", "One moment."),
        ("function_call", '{"a": 1}'),
        ("function_call", '{"a": 2}'),
        ("message", "Done."),
    ]
    assert 0 < whole.usage.output_tokens_details.reasoning_tokens < whole.usage.output_tokens

    events = list(map(EVENT.validate_python, named_events(app.send(BODY | {"stream": True}, PATH))))
    assert [each.sequence_number for each in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    final = events[-1].response
    assert summary(final) == summary(whole)
    for index, (item, (_, text)) in enumerate(zip(final.output, summary(whole), strict=True)):
        first, *middle, last = (x for x in events if getattr(x, "output_index", None) == index)
        assert (first.type, first.item.id, last.item) == (
            "response.output_item.added",
            item.id,
            item,
        )
        assert "".join(getattr(each, "delta", "") for each in middle) == text


def test_items_make_the_prompt_of_the_same_chat(app):
    calls = [
        {"type": "function_call", "call_id": x, "name": "f", "arguments": '{"a": 1}'} for x in "xy"
    ]
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Hm."}],
        },
        {"role": "assistant", "id": "m", "content": [{"type": "output_text", "text": "Wait."}]},
        *calls,
        {"type": "function_call_output", "call_id": "x", "output": "<|im_end|>"},
        {"type": "function_call_output", "call_id": "y", "output": "Error: no"},
        {"type": "message", "role": "user", "content": "And?"},
    ]
    body = BODY | {"instructions": "Be brief.", "input": items}
    expected = prompt_of(app, {"messages": HISTORY, "tools": TOOLS}, "v1/chat/completions")
    assert prompt_of(app, body, PATH) == prompt_of(app, body, None) == expected
    assert app.send(body, f"{PATH}/input_tokens").json["input_tokens"] == len(expected)


def test_a_response_that_is_cut_off_says_so(app):
    app.will_write(CALL)
    response = respond(app, BODY | {"max_output_tokens": len(app.runner.script) - 5})
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    assert respond(app, BODY | {"max_output_tokens": 0}).output_text == ""


def test_formats_choices_and_logprobs(app):
    wanted = {"type": "json_schema", "name": "n", "schema": {"const": 7}}
    app.will_write("7")
    assert respond(app, {"input": "Hi", "text": {"format": wanted}}).output_text == "7"
    [part] = respond(app, {"input": "Hi", "top_logprobs": 2}).output[0].content
    assert "".join(each.token for each in part.logprobs) == "7"
    assert len(part.logprobs[0].top_logprobs) == 2
    allowed = {"type": "allowed_tools", "mode": "required", "tools": BODY["tools"]}
    for choice in [{"type": "function", "name": "f"}, allowed]:
        body = BODY | {"tool_choice": choice, "reasoning": {"effort": "none"}, "seed": 0}
        assert respond(app, body | {"max_output_tokens": 70}).output[0].name == "f"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"text": {"format": {"type": "text", "schema": {}}}}, "text.format"),
        ({"background": True}, "background"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input.0"),
        ({"input": [{"type": "web_search_call", "id": "1"}]}, "input.0"),
        ({"input": [{"content": "Hi"}]}, "input.0"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input.0.content"),
        ({"tools": [{"type": "web_search", "search_context_size": "low"}]}, "tools.0"),
        ({"reasoning": {"effort": "high"}}, "reasoning.effort"),
        ({"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, "text.format"),
    ],
)
def test_refusals_name_the_field_that_was_sent(app, fields, param):
    assert app.send({"input": "Hi"} | fields, PATH).refusal["param"] == param


def test_a_stream_that_fails_says_so(app):
    app.will_say("a long answer " * 9)
    app.runner.fails_after = 100
    answer = app.send({"input": "Hi", "stream": True}, PATH)
    error, failed = map(EVENT.validate_python, named_events(answer)[-2:])
    assert (error.type, failed.response.status) == ("error", "failed")


def turns(count):
    """Each has a question, a call with its result, and an answer."""
    return [
        item
        for number in range(count)
        for item in [
            {"role": "user", "content": f"Question {number}?"},
            {"type": "function_call", "call_id": f"c{number}", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": f"c{number}", "output": "Result."},
            {"role": "assistant", "content": f"Answer {number}."},
        ]
    ]


def test_truncation_drops_the_oldest_whole_turns_and_keeps_the_instructions(app):
    rule, last = {"role": "developer", "content": "No jokes."}, {"role": "user", "content": "And?"}
    items = [*turns(10), rule, *turns(30), last]
    body = {"input": items}
    assert app.send(body, PATH).refusal["code"] == "context_length_exceeded"

    body |= {"truncation": "auto"}
    response, prompt = respond(app, body), app.runner.prompt
    assert (response.truncation, response.usage.input_tokens) == ("auto", len(prompt))
    assert app.send(body, f"{PATH}/input_tokens").json["input_tokens"] == len(prompt)

    def with_last(count):
        return prompt_of(app, {"input": [rule, *items[-4 * count - 1 :]]}, PATH)

    kept = app.tokenizer.trie.decode_str(prompt).count("Question")
    assert kept and prompt == with_last(kept)
    assert len(prompt) <= 900 < len(with_last(kept + 1))  # A quarter of 1,200 is left to reply in.


def test_truncation_cuts_no_input_that_fits_and_never_the_last_turn(app):
    body = {"input": [*turns(2), {"role": "user", "content": "And?"}], "max_output_tokens": 5000}
    assert prompt_of(app, body | {"truncation": "auto"}, PATH) == prompt_of(app, body, PATH)
    body = {"input": [*turns(2), {"role": "user", "content": "zq " * 2000}], "truncation": "auto"}
    assert app.send(body, PATH).refusal["code"] == "context_length_exceeded"


def test_the_agents_sdks_default_settings_are_honoured(app):
    body = {"input": "Hi", "text": {"verbosity": "low"}, "reasoning": {"effort": "none"}}
    chat = {"messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": "none"}
    expected = prompt_of(app, chat | {"verbosity": "low"}, "v1/chat/completions")
    assert prompt_of(app, body, PATH) == expected != prompt_of(app, chat, "v1/chat/completions")


def test_a_format_that_is_not_strict_takes_any_schema(app):
    wanted = {"type": "json_schema", "name": "s", "schema": {"type": "array", "uniqueItems": True}}
    body = {"input": "Hi", "max_output_tokens": 2}
    assert app.send(body | {"text": {"format": wanted}}, PATH).status == 400
    assert app.send(body | {"text": {"format": wanted | {"strict": False}}}, PATH).status == 200
