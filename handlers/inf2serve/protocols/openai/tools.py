"""The tools that a request offers, and which of them its reply may call."""

import secrets
import string
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from inf2serve.errors import RequestError
from inf2serve.protocols import limits
from inf2serve.protocols.fields import Fields

NO_PARAMETERS = {"type": "object", "properties": {}}
CALL_ID_LENGTH = 9
"""Mistral's templates insist on nine letters or digits, and no others care."""


def _check_name(name: str) -> str:
    """A model writes the name with no escapes, among the markers of its call."""
    if not name.isprintable() or name != name.strip() or set(name) & set('"\\<>{}'):
        raise ValueError('must be printable, with none of " \\ < > { }, and no space at either end')
    return name


FunctionName = Annotated[str, Field(min_length=1, max_length=128), AfterValidator(_check_name)]


class Function(Fields):
    name: FunctionName
    description: str = ""
    parameters: dict[str, Any] = NO_PARAMETERS
    strict: bool = False

    @model_validator(mode="before")
    @classmethod
    def _rename_arguments(cls, values: Any) -> Any:
        """TGI also calls the schema `arguments`."""
        if isinstance(values, dict) and values.get("parameters") is None:
            values = dict(values)
            values["parameters"] = values.pop("arguments", None)
        return values


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function
    cache_control: Any = None
    """A hint for Anthropic's cache, which changes no reply."""

    def describe(self, with_defaults: bool = False) -> dict[str, Any]:
        function = self.function.model_dump(exclude={"strict"}, exclude_unset=not with_defaults)
        return {"type": "function", "function": function}


Tools = Annotated[list[Tool], Field(max_length=limits.TOOLS)]


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Tools


class NamedTools(Fields):
    type: Literal["function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


def _usual_choice(choice: Any) -> Any:
    """TGI and its clients also name a function as `"f"`, or as `{"name": "f"}`."""
    if isinstance(choice, str) and choice not in ("none", "auto", "required"):
        return {"function": {"name": choice}}
    if isinstance(choice, dict) and "name" in choice and "function" not in choice:
        rest = {key: value for key, value in choice.items() if key != "name"}
        return rest | {"function": {"name": choice["name"]}}
    return choice


ToolChoice = Annotated[
    Literal["none", "auto", "required"] | NamedTools, BeforeValidator(_usual_choice)
]


class Toolbox:
    """The functions that one reply may call, and whether it has to."""

    def __init__(self, tools: Sequence[Tool], choice: str | NamedTools, parallel: bool) -> None:
        offered = {tool.function.name: tool.function for tool in tools}
        if len(offered) < len(tools):
            raise RequestError("two functions have the same name", "tools")
        if isinstance(choice, str):
            names, self.must_call = [] if choice == "none" else list(offered), choice == "required"
        elif choice.type == "function" and choice.function:
            names, self.must_call, parallel = [choice.function.name], True, False
        elif choice.type == "allowed_tools" and choice.allowed_tools:
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            self.must_call = choice.allowed_tools.mode == "required"
        else:
            raise RequestError("Field required", f"tool_choice.{choice.type}")
        if (self.must_call and not names) or not offered.keys() >= set(names):
            raise RequestError("asks for a function that is not in tools", "tool_choice")
        self.functions = [offered[name] for name in dict.fromkeys(names)]
        self.is_parallel = parallel


def new_call_id() -> str:
    alphabet = string.ascii_letters + string.digits
    return "".join(secrets.choice(alphabet) for _ in range(CALL_ID_LENGTH))
