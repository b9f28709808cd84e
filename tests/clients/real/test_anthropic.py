import anthropic
import pytest
from weather import ASK, FUNCTION, QUESTION, TOO_LONG, Place, chat, get_weather

MODEL = {"model": "smol", "max_tokens": 48}


@pytest.fixture
def client(url):
    with anthropic.Anthropic(base_url=url) as client:
        yield client


def test_messages(client):
    assert [each.id for each in client.models.list()] == ["smol"]
    request = {"system": "Be brief.", "messages": chat(QUESTION)}
    whole = client.messages.create(**MODEL, **request)
    with client.messages.stream(**MODEL, **request) as stream:
        assert "Paris" in whole.content[0].text == "".join(stream.text_stream)
    counted = client.messages.count_tokens(model="smol", **request).input_tokens
    assert counted == whole.usage.input_tokens + whole.usage.cache_read_input_tokens
    parsed = client.messages.parse(**MODEL, **request, output_format=Place).parsed_output
    assert isinstance(parsed, Place)


def test_tool_loop(client, tool_choice):
    messages = chat(ASK)
    tool = {"name": FUNCTION["name"], "input_schema": FUNCTION["parameters"]}
    request = MODEL | {"messages": messages, "tools": [tool]}
    with client.messages.stream(**request, **tool_choice({"type": "any"})) as stream:
        message = stream.get_final_message()
    assert message.stop_reason == "tool_use"
    results = [
        {"type": "tool_result", "tool_use_id": use.id, "content": get_weather(**use.input)}
        for use in message.content
    ]
    messages += [{"role": "assistant", "content": message.content}, *chat(results)]
    assert "sunny" in client.messages.create(**request).content[0].text


def test_tool_runner(client):
    def stop_reasons(**options):
        request = MODEL | {"messages": chat(ASK), "tools": [anthropic.beta_tool(get_weather)]}
        runner = client.beta.messages.tool_runner(**request, **options, max_iterations=2)
        return [message.stop_reason for message in runner]

    assert stop_reasons() == ["tool_use", "end_turn"]
    assert stop_reasons(tool_choice={"type": "tool", "name": "get_weather"}) == ["tool_use"] * 2


def test_errors(client):
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as caught:
        client.messages.create(**MODEL, messages=chat(TOO_LONG))
    assert caught.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.messages.create(model="other", max_tokens=1, messages=chat(QUESTION))
