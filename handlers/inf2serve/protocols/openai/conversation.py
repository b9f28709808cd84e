"""Messages and tools, in the shape that the checkpoint's chat template can take."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile, zip_longest
from typing import Any

import pydantic_core

from inf2serve.engine.chat_template import ChatTemplate, Variables
from inf2serve.errors import RequestError
from inf2serve.protocols.openai.call_formats import CallFormat, template_format
from inf2serve.protocols.openai.messages import ChatMessage
from inf2serve.protocols.openai.tools import CALL_ID_LENGTH, Tool

Turn = dict[str, Any]

TOOLS_INTRODUCTION = "You can call these functions:"
AFTER_RESULTS = "If that is enough, answer my question in plain words."
"""Without this, a model whose template knows no tools tends to make the same call again."""


def render(
    messages: Sequence[ChatMessage],
    tools: Sequence[Tool],
    template: ChatTemplate,
    form: CallFormat,
    options: Variables,
) -> tuple[Variables, str]:
    """The first shape that the template accepts, and the text that it makes of it."""
    complaints = []
    for shape in _shapes(messages, tools, template, form):
        try:
            text = template.render(options | shape)
        except Exception as error:  # A template is a program, and can fail in any way.
            complaints.append(str(error)[:500])
            continue
        # Some templates pass over a system message in silence.
        if not tools or "tools" in shape or TOOLS_INTRODUCTION in text:
            return options | shape, text
        complaints.append("it leaves out the list of tools")
    raise RequestError(f"the model's chat template refuses them: {complaints[0]}", "messages")


def _shapes(
    messages: Sequence[ChatMessage], tools: Sequence[Tool], template: ChatTemplate, form: CallFormat
) -> Iterator[Variables]:
    """The chat as the client sent it, and then in forms that ask ever less of a template."""
    has_calls = any(each.tool_calls or each.role == "tool" for each in messages)
    source = template.tool_source if tools else template.source
    if (tools or has_calls) and template_format(source):
        for order in _orders(messages):
            yield from _own_shapes(order, tools, source, form)
    for order in _orders(messages):
        yield from _plain_shapes(order, tools, form)


def _orders(messages: Sequence[ChatMessage]) -> Iterator[Sequence[ChatMessage]]:
    yield messages
    if (alternating := _alternating(messages)) != messages:
        yield alternating


def _own_shapes(
    messages: Sequence[ChatMessage], tools: Sequence[Tool], source: str, form: CallFormat
) -> Iterator[Variables]:
    """For a template that knows tools."""
    listed = {"tools": [tool.describe() for tool in tools]} if tools else {}
    if "tool_calls" in source:
        yield listed | {"conversation": [_turn_with_calls(each, form) for each in messages]}
    # Llama 3's template takes only one call in a message, and others need every field.
    listed = {"tools": [tool.describe(with_defaults=True) for tool in tools]} if tools else {}
    yield listed | {"conversation": [_turn(each, form) for each in messages]}


def _plain_shapes(
    messages: Sequence[ChatMessage], tools: Sequence[Tool], form: CallFormat
) -> Iterator[Variables]:
    """Tools, calls and results become words. In the end the system's become the user's."""
    turns = _plain_turns(messages, form)
    if tools:
        own = [turns.pop(0)["content"]] if turns[0]["role"] == "system" else []
        preface = _paragraphs(*own, _instructions(tools, form))
        turns.insert(0, {"role": "system", "content": preface})
    yield {"conversation": turns}
    if [turn["role"] for turn in turns[:2]] == ["system", "user"]:
        system, user, *rest = turns
        first = user | {"content": _paragraphs(system["content"], user["content"])}
        yield {"conversation": [first, *rest]}


def _alternating(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Hosted APIs take roles in any order. Many templates want one system turn, and then a user's.

    Later instructions become the user's words, and messages in a row from one side are joined.
    """
    opening = list(takewhile(lambda each: each.speaker == "system", messages))
    rest = [
        each.model_copy(update={"role": "user"}) if each.speaker == "system" else each
        for each in messages[len(opening) :]
    ]
    if rest and rest[0].role == "assistant":
        rest.insert(0, ChatMessage(role="user"))
    joined: list[ChatMessage] = []
    for speaker, group in groupby(opening + rest, key=lambda each: each.speaker):
        run = list(group)
        joined += run if speaker == "tool" or len(run) == 1 else [_joined(run)]
    return joined


def _joined(run: Sequence[ChatMessage]) -> ChatMessage:
    return ChatMessage.model_construct(
        role=run[0].role,
        name=run[0].name if len({each.name for each in run}) == 1 else "",
        content=_paragraphs(*(each.text for each in run)),
        reasoning_content=_paragraphs(*(each.thinking for each in run)),
        tool_calls=[call for each in run for call in each.tool_calls],
    )


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _turn(message: ChatMessage, form: CallFormat) -> Turn:
    """The message's calls are text, as the model would have written them."""
    functions = [each.function for each in message.tool_calls]
    calls = [form.write(each.name, each.arguments) for each in functions]
    optional = {
        "name": message.name,
        "reasoning_content": message.thinking,
        "tool_call_id": message.tool_call_id and _call_id(message.tool_call_id, form),
    }
    return {
        "role": message.speaker,
        "content": "\n".join(filter(None, [message.text, *calls])),
    } | {key: value for key, value in optional.items() if value}


def _turn_with_calls(message: ChatMessage, form: CallFormat) -> Turn:
    calls = [
        {
            "id": _call_id(each.id, form),
            "type": "function",
            "function": {"name": each.function.name, "arguments": _parse(each.function.arguments)},
        }
        for each in message.tool_calls
    ]
    return (
        _turn(message, form) | {"content": message.text} | ({"tool_calls": calls} if calls else {})
    )


def _parse(arguments: str) -> Any:
    """Templates take arguments as an object. Those of a call that was cut off stay text."""
    try:
        return pydantic_core.from_json(arguments or "{}")
    except ValueError:
        return arguments


def _call_id(given: str, form: CallFormat) -> str:
    """A chat that another server began has ids that Mistral's templates refuse."""
    if form.marker != "[TOOL_CALLS]" or len(given) == CALL_ID_LENGTH:
        return given
    return hashlib.sha256(given.encode()).hexdigest()[:CALL_ID_LENGTH]


def _plain_turns(messages: Sequence[ChatMessage], form: CallFormat) -> list[Turn]:
    """Results become the user's words. They join their neighbours, so that roles alternate."""
    runs: list[list[Turn]] = []
    follows_tool = False
    for message, following in zip_longest(messages, messages[1:]):
        turn, is_tool = _turn(message, form), message.role == "tool" or bool(message.tool_calls)
        if message.role == "tool":
            turn = {"role": "user", "content": f"The function returned: {message.text}"}
            if not following or following.role == "assistant":
                turn["content"] += f"\n{AFTER_RESULTS}"
        if runs and runs[-1][0]["role"] == turn["role"] and (is_tool or follows_tool):
            runs[-1].append(turn)
        else:
            runs.append([turn])
        follows_tool = is_tool
    return [run[0] | {"content": "\n".join(turn["content"] for turn in run)} for run in runs]


def _instructions(tools: Sequence[Tool], form: CallFormat) -> str:
    functions = [tool.describe(with_defaults=True)["function"] for tool in tools]
    listing = "\n".join(json.dumps(each, ensure_ascii=False) for each in functions)
    example = form.example.replace('"NAME"', "NAME").replace("ARGUMENTS", "{...}")
    manner = "a call in this form:\n" if form.needs_marker else "a line of JSON: "
    return f"{TOOLS_INTRODUCTION}\n{listing}\nTo call one, reply with only {manner}{example}"
