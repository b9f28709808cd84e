import json

import litellm
import pytest
from weather import ASK, QUESTION, TOO_LONG, TOOLS, chat, get_weather

litellm.telemetry = False


@pytest.fixture(params=["openai", "hosted_vllm", "anthropic"])
def target(request, url):
    base = url if request.param == "anthropic" else f"{url}/v1"
    return {"model": f"{request.param}/smol", "api_base": base}


def test_chat(target):
    text = litellm.completion(**target, messages=chat(QUESTION)).choices[0].message.content
    chunks = litellm.completion(**target, messages=chat(QUESTION), stream=True)
    assert "Paris" in text == "".join(each.choices[0].delta.content or "" for each in chunks)


def test_tool_loop(target, tool_choice):
    messages = chat(ASK)
    request = target | {"messages": messages, "tools": TOOLS}
    chunks = list(litellm.completion(**request, **tool_choice("required"), stream=True))
    message = litellm.stream_chunk_builder(chunks).choices[0].message
    messages.append(message)
    for call in message.tool_calls:
        report = get_weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": report})
    assert "sunny" in litellm.completion(**request).choices[0].message.content


def test_a_prompt_that_is_too_long(target):
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(**target, messages=chat(TOO_LONG))
