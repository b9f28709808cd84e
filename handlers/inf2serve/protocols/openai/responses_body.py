"""A request to OpenAI's Responses API, and the chat that it stands for."""

from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from inf2serve.config import Natural
from inf2serve.protocols import limits
from inf2serve.protocols.fields import MESSAGE_LIST, Alternatives, Fields
from inf2serve.protocols.model import Model
from inf2serve.protocols.openai.chat_body import ChatBody, ChatOptions, Effort, Verbosity
from inf2serve.protocols.openai.common import Labels, StreamOptions
from inf2serve.protocols.openai.messages import History, JoinedText, Text
from inf2serve.protocols.openai.tools import NO_PARAMETERS, FunctionName
from inf2serve.protocols.openai.truncation import drop_oldest_turns
from inf2serve.protocols.structured import NamedSchema

FIELD_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    "logprobs": "top_logprobs",
}
"""This API's names for the chat's fields."""
NEEDED_KEYS = {
    "message": ("role", "content"),
    "reasoning": (),
    "function_call": ("name",),
    "function_call_output": ("output",),
}
"""The types of item that are served, each with the keys that it must have."""


class InputItem(History):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "assistant"
    content: JoinedText = ""

    call_id: str = ""
    name: str = ""
    arguments: Text = "{}"
    output: JoinedText = ""

    @model_validator(mode="after")
    def _check_type(self) -> "InputItem":
        if self.type == "item_reference":
            raise ValueError("this server stores no items; tell the client that store is false")
        if self.type not in NEEDED_KEYS:
            raise ValueError(f"its type must be one of {', '.join(NEEDED_KEYS)}")
        if missing := [key for key in NEEDED_KEYS[self.type] if key not in self.model_fields_set]:
            raise ValueError(f"a {self.type} needs {' and '.join(missing)}")
        return self

    @property
    def speaker(self) -> str:
        if self.type == "message":
            return "system" if self.role == "developer" else self.role
        return "tool" if self.type == "function_call_output" else "assistant"

    def call(self) -> dict[str, Any]:
        return {"id": self.call_id, "function": {"name": self.name, "arguments": self.arguments}}


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class FunctionTool(Fields):
    unsupported: ClassVar = {
        "allowed_callers": (["direct"],),
        "async": (False,),
        "defer_loading": (False,),
    }

    type: Literal["function"] = "function"
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] = NO_PARAMETERS
    strict: bool = False
    output_schema: Any = None
    """What the client's function returns, which is for the client to check."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_hosted(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("type", "function") != "function":
            raise ValueError("this server takes only tools of the type function")
        return values

    def describe(self) -> dict[str, Any]:
        return self.model_dump(exclude={"output_schema"})

    def translate(self) -> dict[str, Any]:
        return {"function": self.model_dump(exclude={"type", "output_schema"}, exclude_unset=True)}


FunctionTools = Annotated[list[FunctionTool], Field(max_length=limits.TOOLS)]


class FunctionChoice(Fields):
    type: Literal["function", "allowed_tools"]
    name: FunctionName | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: FunctionTools = []

    def translate(self) -> dict[str, Any]:
        if self.type == "function":
            return {"function": {"name": self.name}}
        allowed = {"mode": self.mode, "tools": [tool.translate() for tool in self.tools]}
        return {"type": self.type, "allowed_tools": allowed}


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextConfig(Fields):
    format: TextFormat = TextFormat()
    verbosity: Verbosity = "medium"


class ReasoningConfig(Fields):
    unsupported: ClassVar = {"context": ("auto",), "mode": ("standard",)}

    effort: Effort | None = None

    # The thinking comes back in full, which leaves nothing for a summary to add.
    summary: str = ""
    generate_summary: str = ""


class ResponsesBody(ChatOptions, Labels):
    unsupported: ClassVar = {
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "moderation": (),
        "previous_response_id": (),
        "prompt": (),
    }
    advice: ClassVar = dict.fromkeys(
        ["conversation", "previous_response_id"],
        "; it stores nothing, so send the earlier items in input",
    )

    input: Annotated[list[InputItem], MESSAGE_LIST, BeforeValidator(_as_items)]
    instructions: str | None = None
    max_output_tokens: Natural | None = None
    tools: FunctionTools = []
    tool_choice: Literal["none", "auto", "required"] | FunctionChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include: list[str] = []
    top_logprobs: Alternatives = 0
    stream_options: StreamOptions = StreamOptions()
    truncation: Literal["auto", "disabled"] = "disabled"
    max_tool_calls: Natural | None = None
    """This counts only calls to the tools that OpenAI hosts."""

    @property
    def has_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    def chat(self, model: Model) -> ChatBody:
        choice, wanted = self.tool_choice, self.text.format
        schema = wanted.value if "value" in wanted.model_fields_set else None
        named = {"schema": schema, "strict": wanted.strict}
        described = {"json_schema": named} if wanted.type == "json_schema" else {}
        chat = self.as_chat(
            {
                "messages": list(self._turns()),
                "max_completion_tokens": self.max_output_tokens,
                "tools": [tool.translate() for tool in self.tools],
                "tool_choice": choice if isinstance(choice, str) else choice.translate(),
                "parallel_tool_calls": self.parallel_tool_calls,
                "response_format": {"type": wanted.type, "value": schema} | described,
                "reasoning_effort": self.reasoning.effort,
                "verbosity": self.text.verbosity,
                "logprobs": self.has_logprobs,
                "top_logprobs": self.top_logprobs,
            }
        )
        return drop_oldest_turns(chat, model) if self.truncation == "auto" else chat

    def _turns(self) -> Iterator[dict[str, Any]]:
        """The assistant's items in a row are one turn, and so are instructions in a row."""
        opening = [InputItem(role="system", content=self.instructions)] if self.instructions else []
        for role, run in groupby([*opening, *self.input], key=lambda item: item.speaker):
            items = list(run)
            if role == "tool":
                for item in items:
                    yield {"role": role, "tool_call_id": item.call_id, "content": item.output}
            elif role == "user":
                yield from ({"role": role, "content": item.content} for item in items)
            else:
                thoughts = (item.content for item in items if item.type == "reasoning")
                yield {
                    "role": role,
                    "content": [item.content for item in items if item.type == "message"],
                    "reasoning_content": "\n".join(filter(None, thoughts)),
                    "tool_calls": [item.call() for item in items if item.type == "function_call"],
                }
