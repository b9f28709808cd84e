"""Chat messages, as clients send them."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from inf2serve.protocols import limits
from inf2serve.protocols.fields import Fields

MOST_PARTS = 4096
TEXT_KEYS = {
    **dict.fromkeys(["text", "input_text", "output_text", "reasoning_text"], "text"),
    "refusal": "refusal",
}
"""Where each type of part has its text."""
THINKING_PARTS = ("thinking", "redacted_thinking", "reasoning")


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if len(content) > MOST_PARTS:
        raise ValueError(f"has over {MOST_PARTS} parts")
    texts = []
    for part in content:
        kind = str(part.get("type")) if isinstance(part, dict) else ""
        if kind in THINKING_PARTS:
            continue
        texts.append(part.get(TEXT_KEYS[kind]) if kind in TEXT_KEYS else part)
        if not isinstance(texts[-1], str):
            raise ValueError("this model takes text parts only")
    return "\n".join(texts)


def _as_json(value: Any) -> Any:
    """TGI's clients send a call's arguments as an object, and its id as a number."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | int) else value


Text = Annotated[str, BeforeValidator(_as_json)]
JoinedText = Annotated[str, BeforeValidator(_join_parts)]
"""Text, or a list of parts that hold text."""


class History(Fields):
    """Clients send back what they were given, with notes of their own. Those are left out."""

    labels: ClassVar[set[str]] = {"role"}
    """With only these keys beside it, an unknown one is more likely a misspelling than a note."""

    @model_validator(mode="before")
    @classmethod
    def _drop_notes(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        known = {*cls.model_fields, *cls.unsupported}
        kept = {name: value for name, value in values.items() if name in known}
        return values if kept.keys() <= cls.labels else kept


class CalledFunction(History):
    name: str
    arguments: Text = "{}"


class ToolCall(History):
    id: Text = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(History):
    labels: ClassVar = {"role", "name", "tool_call_id"}
    unsupported: ClassVar = {
        "audio": (),
        "function_call": (),
        "images": ([],),
        "partial": (False,),
        "prefix": (False,),
    }

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: JoinedText = ""
    name: str = ""
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: Any = None
    """What vLLM and OpenRouter call `reasoning_content`."""
    tool_calls: Annotated[list[ToolCall], Field(max_length=limits.TOOLS)] = []
    tool_call_id: Text = ""

    def extended(self, text: str) -> "ChatMessage":
        return self.model_copy(update={"content": self.content + text})

    @property
    def speaker(self) -> str:
        """The role, as templates know it."""
        return "system" if self.role == "developer" else self.role

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.content, self.refusal]))

    @property
    def thinking(self) -> str:
        return self.reasoning_content or (self.reasoning if isinstance(self.reasoning, str) else "")
