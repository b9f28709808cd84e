"""Validation of JSON bodies, and the options that every wire format shares."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from inf2serve.config import Natural, Real, Share, Temperature
from inf2serve.engine.grammar import GrammarSource
from inf2serve.errors import RequestError, suggest
from inf2serve.protocols import limits

_F = TypeVar("_F", bound="Fields")


class Fields(BaseModel):
    """A JSON object whose every field is honoured or refused by name. A null is an absent field."""

    model_config = ConfigDict(frozen=True, protected_namespaces=(), populate_by_name=True)

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Fields of the format that are not served, each with the values that ask for nothing."""
    advice: ClassVar[dict[str, str]] = {}
    """What to add to the refusal of such a field."""

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = {name: value for name, value in values.items() if value is not None}
        for name in sorted(values.keys() - _field_names(cls)):
            if values[name] not in cls.unsupported.get(name, ()):
                raise _RefusedField(cls, name[:64])
        return values

    @classmethod
    def parse(cls: type[_F], values: dict[str, Any]) -> _F:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = error.errors(include_url=False, include_input=False)
            for each in problems:
                if isinstance(cause := each.get("ctx", {}).get("error"), _RefusedField):
                    raise cause.explain(_path(each["loc"])) from None
            # Of a union's complaints, the deepest is about the member that was meant.
            problem = max(problems, key=lambda each: len(each["loc"]))
            message = problem["msg"].removeprefix("Value error, ")
            code = "missing_required_parameter" if problem["type"] == "missing" else None
            raise RequestError(message, _path(problem["loc"]) or None, code=code) from None


class _RefusedField(ValueError):
    """A ValueError, so that pydantic reports where in the body its object is."""

    def __init__(self, fields: type[Fields], name: str) -> None:
        super().__init__()
        self._fields, self._name = fields, name

    def explain(self, path: str) -> RequestError:
        """Finding a suggestion is slow, so only the one field that is reported gets a message."""
        fields, name, place = self._fields, self._name, f" in {path}" if path else ""
        if name in fields.unsupported:
            message = f"not supported{place} by this server{fields.advice.get(name, '')}"
            return RequestError(message, name, code="unsupported_parameter")
        message = f"unknown field{place}{suggest(name, _field_names(fields))}"
        return RequestError(message, name, code="unknown_parameter")


@contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """Around work on a translated body, so that errors name the fields that the client sent."""
    try:
        yield
    except RequestError as error:
        if name := names.get((error.field or "").partition(".")[0]):
            raise error.about(name) from None
        raise


@cache
def _field_names(fields: type[Fields]) -> set[str]:
    return {field.alias or name for name, field in fields.model_fields.items()}


def _path(location: Sequence[str | int]) -> str:
    """pydantic's location of an error, without the union members that it tried."""
    return ".".join(part[:64] for part in map(str, location) if part != "str" and "[" not in part)


def _stop_list(value: Any) -> Any:
    return ([value] if value else []) if isinstance(value, str) else value


def _few_biases(value: Any) -> Any:
    """pydantic checks a dict's length only after it has complained about every entry."""
    if isinstance(value, dict) and len(value) > limits.LOGIT_BIASES:
        raise ValueError(f"may name {limits.LOGIT_BIASES} tokens at most")
    return {} if value == [] else value  # In TGI's types it is a list.


Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=limits.STOP_CHARACTERS)]],
    Field(max_length=limits.STOP_STRINGS),
    BeforeValidator(_stop_list),
]
MESSAGE_LIST = Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)
"""For a chat's messages. Listing the errors of thousands of them would hold up other requests."""
Penalty = Annotated[Real, Field(ge=-2, le=2)]
RepetitionPenalty = Annotated[Real, Field(ge=0.01, le=100)]
Salt = Annotated[str, Field(max_length=limits.SALT_CHARACTERS)]
Bias = Annotated[Real, Field(ge=-100, le=100)]
Alternatives = Annotated[Natural, Field(le=limits.ALTERNATIVES)]


class Options(Fields):
    """How to generate. What is None comes from the server's defaults."""

    max_tokens: Natural | None = None
    max_new_tokens: Natural | None = None
    min_tokens: Natural | None = None
    temperature: Temperature | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    typical_p: Annotated[Share, Field(gt=0)] | None = None
    seed: int | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: RepetitionPenalty | None = None
    logit_bias: Annotated[dict[Natural, Bias], BeforeValidator(_few_biases)] = {}
    stop: Stops = []
    stop_token_ids: Annotated[list[Natural], Field(max_length=limits.STOP_TOKENS)] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    priority: int = 0
    cache_salt: Salt = ""

    @property
    def token_limit(self) -> int | None:
        """The limit on new tokens, which goes by several names."""
        names = ("max_tokens", "max_new_tokens", "max_completion_tokens")
        given = {name: value for name in names if (value := getattr(self, name, None)) is not None}
        if len(set(given.values())) > 1:
            raise RequestError(f"{' and '.join(given)} disagree; send one", next(iter(given)))
        return next(iter(given.values()), None)


@dataclass(frozen=True)
class Extras:
    """What only some wire formats ask for. The `*_field` names are theirs, for error messages."""

    n: int = 1
    continues: bool = True
    logprobs: int | None = None
    score_prompt: bool = False
    logprobs_field: str = "logprobs"
    grammar: GrammarSource | None = None
    grammar_field: str = "response_format"
    fallback_temperature: float = 0.0
    fallback_token_limit: int | None = None
    """The format's own defaults, for when the request, config and checkpoint have none."""
    lets_checkpoint_sample: bool = True
    reports_seed: bool = False
    """A request that draws gets a seed if it has none, so that the reply can say which."""
    history_bias: Callable[[Sequence[int]], Mapping[int, float]] | None = None
    history_bias_field: str = ""
