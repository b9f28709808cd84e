"""A request to Anthropic's Messages API, and the chat that it stands for."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from inf2serve.config import Count, Natural
from inf2serve.errors import RequestError
from inf2serve.protocols import limits
from inf2serve.protocols.fields import MESSAGE_LIST, Fields, Stops
from inf2serve.protocols.openai.chat_body import ChatBody, ChatOptions
from inf2serve.protocols.openai.messages import MOST_PARTS, History, JoinedText
from inf2serve.protocols.openai.tools import FunctionName

FIELD_NAMES = {
    "response_format": "output_config.format",
    "reasoning_effort": "output_config.effort",
}
"""Anthropic's names for the chat's fields."""


class ContentBlock(History):
    type: Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str | None = None
    thinking: str = ""

    id: str = ""
    name: str | None = None
    input: dict[str, Any] = {}

    tool_use_id: str = ""
    content: JoinedText = ""
    is_error: bool = False

    def call(self) -> dict[str, Any]:
        arguments = json.dumps(self.input, ensure_ascii=False)
        return {"id": self.id, "function": {"name": self.name, "arguments": arguments}}

    def result(self) -> dict[str, Any]:
        content = "Error: " * self.is_error + self.content
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class InputMessage(History):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[ContentBlock], Field(max_length=MOST_PARTS), BeforeValidator(_as_blocks)
    ]


class ClientTool(Fields):
    unsupported: ClassVar = {"allowed_callers": (["direct"],), "defer_loading": (False,)}

    type: Literal["custom"] = "custom"
    name: FunctionName
    description: str = ""
    input_schema: dict[str, Any]
    input_examples: list[dict[str, Any]] = []
    strict: bool = False

    # These change no reply.
    cache_control: Any = None
    eager_input_streaming: bool = False

    def translate(self) -> dict[str, Any]:
        examples = (json.dumps(each, ensure_ascii=False) for each in self.input_examples)
        lines = [self.description, *(f"Example: {each}" for each in examples)]
        function = {
            "name": self.name,
            "description": "\n".join(filter(None, lines)) or None,
            "parameters": self.input_schema,
            "strict": self.strict,
        }
        return {"function": function}


class ToolUseChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: FunctionName | None = None
    disable_parallel_tool_use: bool = False

    def translate(self) -> Any:
        if (self.type == "tool") != bool(self.name):
            raise RequestError("goes with the type tool, and with no other", "tool_choice.name")
        if self.name:
            return {"function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class ThinkingConfig(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Fields):
    type: Literal["json_schema"]
    value: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    effort: Literal["low", "medium", "high", "xhigh", "max"] = "high"
    format: OutputFormat | None = None


class MessagesBody(ChatOptions):
    unsupported: ClassVar = {
        "compaction": (),
        "container": (),
        "context_management": (
            *({}, {"edits": []}),
            {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        ),
        "inference_geo": ("global",),
        "mcp_servers": ([],),
        "thread": (),
    }
    advice: ClassVar = {"thread": "; it stores nothing, so send the whole history"}

    messages: Annotated[list[InputMessage], MESSAGE_LIST]
    system: JoinedText = ""
    max_tokens: Natural | None = None
    stop_sequences: Stops = []
    tools: Annotated[list[ClientTool], Field(max_length=limits.TOOLS)] = []
    tool_choice: ToolUseChoice = ToolUseChoice(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    """The older name of `output_config.format`."""

    # Labels, and hints for Anthropic's own servers, which do not change a reply.
    cache_control: Any = None
    metadata: dict[str, Any] = {}
    service_tier: str = ""
    speed: str = ""

    def chat(self) -> ChatBody:
        system = [{"role": "system", "content": self.system}] if self.system else []
        messages: list[dict[str, Any]] = [*system, *self._turns()]
        last, effort = messages[-1], self.output_config.effort
        values = {
            "messages": messages,
            "continue_final_message": last["role"] == "assistant" and not last["tool_calls"],
            "stop": self.stop + self.stop_sequences,
            "tools": [tool.translate() for tool in self.tools],
            "tool_choice": self.tool_choice.translate(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "reasoning_effort": None if effort == "high" else effort,
        }
        if self.thinking:
            switch = {"enable_thinking": self.thinking.type != "disabled"}
            values["chat_template_kwargs"] = switch | self.chat_template_kwargs
        if wanted := self.output_config.format or self.output_format:
            values["response_format"] = {"type": "json", "value": wanted.value}
        return self.as_chat(values)

    def _turns(self) -> Iterator[dict[str, Any]]:
        """Messages in a row from one role are one turn, and each tool's result is a turn."""
        for role, run in groupby(self.messages, key=lambda message: message.role):
            blocks = [block for message in run for block in message.content]
            misplaced = "tool_result" if role == "assistant" else "tool_use"
            if any(block.type == misplaced for block in blocks):
                raise RequestError(f"a message from the {role} has a {misplaced}", "messages")
            results = [block.result() for block in blocks if block.type == "tool_result"]
            texts = [block.text for block in blocks if block.type == "text"]
            yield from results
            if texts or not results:
                yield {
                    "role": role,
                    "content": texts,
                    "reasoning_content": "\n".join(b.thinking for b in blocks if b.thinking),
                    "tool_calls": [block.call() for block in blocks if block.type == "tool_use"],
                }
