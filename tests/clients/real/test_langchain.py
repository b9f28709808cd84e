import operator
from functools import reduce

import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_huggingface import ChatHuggingFace, HuggingFaceEndpoint
from langchain_openai import ChatOpenAI, OpenAI
from weather import ASK, QUESTION, START, TOO_LONG, Place, get_weather


@pytest.fixture(params=["chat", "responses", "hugging face"])
def model(request, url):
    if request.param == "hugging face":
        return ChatHuggingFace(llm=HuggingFaceEndpoint(endpoint_url=url))
    options = {"use_responses_api": True} if request.param == "responses" else {}
    return ChatOpenAI(model="smol", base_url=f"{url}/v1", **options)


def test_chat(model):
    assert model.invoke(QUESTION).text
    assert "".join(chunk.text for chunk in model.stream(QUESTION))


def test_tool_loop(model, tool_choice):
    weather, messages = tool(get_weather), [HumanMessage(ASK)]
    chunks = model.bind_tools([weather], **tool_choice("get_weather")).stream(messages)
    message = reduce(operator.add, chunks)
    [call] = message.tool_calls
    messages += [message, weather.invoke(call)]
    assert model.bind_tools([weather]).invoke(messages).text


def test_structured_output_and_errors(url):
    model = ChatOpenAI(model="smol", base_url=f"{url}/v1")
    assert isinstance(model.with_structured_output(Place).invoke(QUESTION), Place)
    with pytest.raises(ContextOverflowError):
        model.invoke(TOO_LONG)


def test_completions(url):
    for model in OpenAI(model="smol", base_url=f"{url}/v1"), HuggingFaceEndpoint(endpoint_url=url):
        assert model.invoke(START, stop=["."])
        assert "".join(model.stream(START, stop=["."]))
