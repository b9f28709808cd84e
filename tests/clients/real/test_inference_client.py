import json

import pytest
from huggingface_hub import InferenceClient, errors
from weather import ASK, QUESTION, START, TOO_LONG, TOOLS, Place, chat, get_weather


@pytest.fixture
def client(url):
    return InferenceClient(url)


def test_text_generation(client, url):
    text = client.text_generation(START)
    assert "Paris" in text == "".join(client.text_generation(START, stream=True))
    events = list(client.text_generation(START, stream=True, details=True))
    assert all(each.token.logprob <= 0 for each in events)
    grammar = {"type": "json", "value": Place.model_json_schema()}
    assert Place.model_validate_json(client.text_generation(START, grammar=grammar))
    assert InferenceClient(url, provider="hf-inference").get_endpoint_info()["model_id"] == "smol"
    with pytest.raises(errors.ValidationError, match="too long"):
        client.text_generation(TOO_LONG)


def test_chat(client):
    text = client.chat_completion(chat(QUESTION)).choices[0].message.content
    chunks = client.chat_completion(chat(QUESTION), stream=True)
    assert "Paris" in text == "".join(each.choices[0].delta.content for each in chunks)


def test_tool_loop(client, tool_choice):
    messages = chat(ASK)
    reply = client.chat_completion(messages, tools=TOOLS, **tool_choice("required"))
    messages.append(reply.choices[0].message)
    for call in reply.choices[0].message.tool_calls:
        report = get_weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": report})
    chunks = client.chat_completion(messages, tools=TOOLS, stream=True)
    assert "sunny" in "".join(each.choices[0].delta.content or "" for each in chunks)
