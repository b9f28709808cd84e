import asyncio

import agents
import openai
import pytest
from weather import ASK, QUESTION, REPORT, Place, get_weather


@pytest.fixture(params=["responses", "chat_completions"])
def run(request, url):
    agents.set_default_openai_api(request.param)

    async def run(agent, text, streams):
        async with openai.AsyncOpenAI(base_url=f"{url}/v1") as client:
            agents.set_default_openai_client(client, use_for_tracing=False)
            if not streams:
                return await agents.Runner.run(agent, text)
            result = agents.Runner.run_streamed(agent, text)
            assert [event async for event in result.stream_events()]
            return result

    return lambda agent, text, streams=False: asyncio.run(run(agent, text, streams))


@pytest.mark.parametrize("streams", [False, True])
def test_tool_loop(run, streams, tool_choice):
    agent = agents.Agent(
        name="Forecaster",
        model="smol",
        tools=[agents.function_tool(get_weather)],
        model_settings=agents.ModelSettings(**tool_choice("required")),
    )
    result = run(agent, ASK, streams)
    assert REPORT in [getattr(item, "output", None) for item in result.new_items]
    assert "sunny" in result.final_output


def test_the_settings_of_its_default_model(run):
    settings = agents.Agent(name="Guide").model_settings
    agent = agents.Agent(name="Guide", model="smol", model_settings=settings)
    assert "Paris" in run(agent, QUESTION).final_output


def test_a_conversation_and_an_output_type(run):
    agent = agents.Agent(name="Guide", instructions="Be brief.", model="smol")
    first = run(agent, QUESTION)
    assert "Paris" in first.final_output
    items = [*first.to_input_list(), {"role": "user", "content": "Say it as JSON."}]
    assert isinstance(run(agent.clone(output_type=Place), items).final_output, Place)
