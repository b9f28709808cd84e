import json

import openai
import pytest
from weather import ASK, FUNCTION, QUESTION, START, TOO_LONG, TOOLS, Place, chat, get_weather


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1") as client:
        yield client


def test_chat_and_completions(client):
    assert [each.id for each in client.models.list()] == ["smol"]
    request = {"model": "smol", "messages": chat(QUESTION)}
    text = client.chat.completions.create(**request).choices[0].message.content
    chunks = client.chat.completions.create(**request, stream=True)
    assert "Paris" in text == "".join(each.choices[0].delta.content for each in chunks)
    parsed = client.chat.completions.parse(**request, response_format=Place)
    assert isinstance(parsed.choices[0].message.parsed, Place)
    assert "Paris" in client.completions.create(model="smol", prompt=START).choices[0].text


def test_chat_tool_loop(client, tool_choice):
    messages = chat(ASK)
    request = {"model": "smol", "messages": messages, "tools": TOOLS}
    [choice] = client.chat.completions.create(**request, **tool_choice("required")).choices
    assert choice.finish_reason == "tool_calls"
    messages.append(choice.message)
    for call in choice.message.tool_calls:
        report = get_weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": report})
    chunks = client.chat.completions.create(**request, stream=True)
    assert "sunny" in "".join(each.choices[0].delta.content or "" for each in chunks)


def test_responses(client):
    request = {"model": "smol", "instructions": "Be brief.", "input": QUESTION}
    whole = client.responses.create(**request)
    with client.responses.stream(**request) as stream:
        deltas = [each.delta for each in stream if each.type == "response.output_text.delta"]
    assert "Paris" in whole.output_text == "".join(deltas)
    assert client.responses.input_tokens.count(**request).input_tokens == whole.usage.input_tokens
    assert isinstance(client.responses.parse(**request, text_format=Place).output_parsed, Place)


def test_responses_tool_loop(client, tool_choice):
    items = chat(ASK)
    request = {"model": "smol", "input": items, "tools": [{"type": "function"} | FUNCTION]}
    with client.responses.stream(**request, **tool_choice("required")) as stream:
        calls = stream.get_final_response().output
    items += calls
    for call in calls:
        report = get_weather(**json.loads(call.arguments))
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": report})
    assert "sunny" in client.responses.create(**request).output_text


def test_errors(client):
    with pytest.raises(openai.BadRequestError) as caught:
        client.responses.create(model="smol", input=TOO_LONG, stream=True)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")
    with pytest.raises(openai.NotFoundError) as caught:
        client.chat.completions.create(model="other", messages=chat(QUESTION))
    assert caught.value.code == "model_not_found"
