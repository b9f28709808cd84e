import asyncio
import json

import pytest
from text_generation import AsyncClient, Client, errors
from weather import ASK, QUESTION, START, TOO_LONG, TOOLS, chat, get_weather


@pytest.fixture
def client(url):
    return Client(url, timeout=120)


def test_generate(client, url):
    text = client.generate(START).generated_text
    tokens = [each.token for each in client.generate_stream(START)]
    assert "Paris" in text == "".join(token.text for token in tokens if not token.special)
    assert asyncio.run(AsyncClient(url, timeout=120).generate(START)).generated_text == text
    with pytest.raises(errors.ValidationError, match="too long"):
        client.generate(TOO_LONG)


def test_details(client):
    reply = client.generate(START, temperature=0.9, best_of=2, decoder_input_details=True)
    [other] = reply.details.best_of_sequences
    assert "".join(token.text for token in other.prefill) == START
    assert other.seed != reply.details.seed


def test_chat(client):
    text = client.chat(chat(QUESTION)).choices[0].message.content
    chunks = client.chat(chat(QUESTION), stream=True)
    assert "Paris" in text == "".join(each.choices[0].delta.content for each in chunks)


def test_tool_loop(client, tool_choice):
    request = {"tools": TOOLS} | tool_choice("get_weather")
    message = client.chat(chat(ASK), **request).choices[0].message
    arguments = message.tool_calls[0]["function"]["arguments"]
    deltas = [each.choices[0].delta for each in client.chat(chat(ASK), **request, stream=True)]
    assert arguments == "".join(x.tool_calls.function.arguments for x in deltas if x.tool_calls)
    result = {"role": "tool", "content": get_weather(**json.loads(arguments))}
    reply = client.chat([*chat(ASK), message, result], tools=TOOLS)
    assert "sunny" in reply.choices[0].message.content
