"""Structured output, in the words of OpenAI, vLLM and TGI."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import pydantic_core
from pydantic import BeforeValidator, Field

from inf2serve.engine.grammar import GrammarSource, choice_grammar, lark_grammar, regex_grammar
from inf2serve.engine.matcher.answers import AnswerSchema
from inf2serve.errors import RequestError
from inf2serve.protocols import limits
from inf2serve.protocols.fields import Fields

ANY_OBJECT = AnswerSchema({"type": "object"})


class Constraint(NamedTuple):
    """What an answer has to match, and the field that asked for it."""

    field: str
    rule: AnswerSchema | GrammarSource

    @property
    def grammar(self) -> GrammarSource:
        if isinstance(self.rule, AnswerSchema):
            return GrammarSource(f"start: {self.rule.as_lark()}")
        return self.rule


def only_constraint(constraints: Iterable[Constraint]) -> Constraint | None:
    first, second, *_ = *constraints, None, None
    if first and second:
        raise RequestError(f"cannot be used with {first.field}", second.field)
    return first


def _read_schema(schema: Any) -> Any:
    """vLLM and TGI take a schema as an object, or as the JSON of one."""
    if not isinstance(schema, str):
        return schema
    if len(schema) > limits.GRAMMAR_CHARACTERS:
        raise ValueError(f"over the limit of {limits.GRAMMAR_CHARACTERS} characters")
    try:
        return pydantic_core.from_json(schema, allow_inf_nan=False)
    except ValueError as error:
        raise ValueError(f"the schema is not valid JSON: {error}") from None


Schema = Annotated[dict[str, Any], BeforeValidator(_read_schema)]
Source = Annotated[str, Field(max_length=limits.GRAMMAR_CHARACTERS)]
Texts = Annotated[list[Source], Field(min_length=1)]


class NamedSchema(Fields):
    name: str = ""
    description: str = ""
    value: Schema = Field(default={}, alias="schema")
    strict: bool = True

    @property
    def answer(self) -> AnswerSchema:
        return AnswerSchema(self.value, self.strict)


class ResponseFormat(Fields):
    """OpenAI's `response_format`. TGI's, and its `grammar`, have a `value` instead."""

    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: NamedSchema | None = None
    value: Any = None
    inline_schema: Any = Field(default=None, alias="schema")
    """What llama.cpp's clients call the `value`."""

    def constraints(self, field: str) -> list[Constraint]:
        value = self.inline_schema if self.value is None else self.value
        if self.json_schema and self.type in ("text", "regex"):
            raise RequestError(f"the type {self.type} takes no schema", field)
        if self.type == "text":
            if value is not None:
                raise RequestError("the type text takes no value", field)
            return []
        if self.type == "regex":
            if not isinstance(value, str):
                raise RequestError("regex takes a string as its value", field)
            return [Constraint(field, regex_grammar(value))]
        return [Constraint(field, self._schema(value, field))]

    def _schema(self, value: Any, field: str) -> AnswerSchema:
        if self.json_schema:
            return self.json_schema.answer
        if value is None:
            if self.type == "json_object":
                return ANY_OBJECT
            missing = "json_schema" if self.type == "json_schema" else "value"
            raise RequestError("Field required", f"{field}.{missing}")
        is_named = self.type == "json_schema" and isinstance(value, dict) and "schema" in value
        try:
            return NamedSchema.parse(value if is_named else {"schema": value}).answer
        except RequestError as error:
            raise error.about(f"{field}.value") from None


class StructuredOutputs(Fields):
    unsupported: ClassVar = {
        "disable_additional_properties": (False,),
        "structural_tag": (),
        "whitespace_pattern": (),
    }

    json_schema: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: Source | None = None
    choice: Texts | None = None
    grammar: Source | None = None

    # JSON never has free whitespace here, and there is one backend.
    disable_any_whitespace: bool = False
    disable_fallback: bool = False

    def constraints(self, prefix: str) -> list[Constraint]:
        """`prefix` and the name of a kind make the name of a field."""
        rules: dict[str, AnswerSchema | GrammarSource | None] = {
            "json": None if self.json_schema is None else AnswerSchema(self.json_schema),
            "json_object": ANY_OBJECT if self.json_object else None,
            "regex": None if self.regex is None else regex_grammar(self.regex),
            "choice": None if self.choice is None else choice_grammar(self.choice),
            "grammar": None if self.grammar is None else lark_grammar(self.grammar),
        }
        return [Constraint(prefix + kind, rule) for kind, rule in rules.items() if rule is not None]


class Guides(Fields):
    """vLLM's fields for structured output. The `guided_` ones are its older names."""

    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Schema | None = None
    guided_regex: Source | None = None
    guided_choice: Texts | None = None
    guided_grammar: Source | None = None
    guided_decoding_backend: str = ""
    """Any backend enforces the same grammar."""

    @property
    def guides(self) -> list[Constraint]:
        older = StructuredOutputs.model_construct(
            json=self.guided_json,
            regex=self.guided_regex,
            choice=self.guided_choice,
            grammar=self.guided_grammar,
        )
        return self.structured_outputs.constraints("structured_outputs.") + older.constraints(
            "guided_"
        )
