"""The questions and the tool that all the clients use."""

from typing import Literal

import pydantic

QUESTION = "What is the capital of France?"
START = "The capital of France is"
ASK = "What is the weather in Paris?"
TOO_LONG = "word " * 2000
REPORT = "It is sunny and 21 degrees."
CITIES = ("Paris", "Rome")


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]


def get_weather(city: Literal["Paris", "Rome"]) -> str:
    """Get the weather in a city."""
    assert city in CITIES
    return REPORT


def chat(text):
    return [{"role": "user", "content": text}]


FUNCTION = {
    "name": "get_weather",
    "description": get_weather.__doc__,
    "parameters": Place.model_json_schema(),
}
TOOLS = [{"type": "function", "function": FUNCTION}]
