"""What a grammar is compiled from."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from llguidance import regex_to_lark

JSON_OPTIONS = {
    # With free whitespace, a weak model can fill its whole reply with blanks.
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allow_general_unicode_escapes": True,
}


class ToolSchema(NamedTuple):
    """A tool's parameters. The compiler defines `rule` to match its arguments."""

    rule: str
    tool: str
    schema: str
    """As JSON."""
    is_strict: bool


@dataclass(frozen=True)
class GrammarSource:
    text: str
    """In llguidance's dialect of Lark, or in GBNF."""
    tools: tuple[ToolSchema, ...] = ()
    answer: str = ""
    """A whole grammar of its own, which the compiler defines the rule `answer` to match."""

    def __len__(self) -> int:
        return len(self.text) + len(self.answer) + sum(len(each.schema) for each in self.tools)


def json_rule(schema: dict[str, Any], is_lenient: bool = False) -> str:
    """The body of a Lark rule that matches one line of JSON, with keys in the schema's order."""
    return "%json " + json.dumps(schema | {"x-guidance": JSON_OPTIONS | {"lenient": is_lenient}})


def literal(text: str) -> str:
    """`text` as a string in a Lark grammar."""
    return json.dumps(text, ensure_ascii=False)


def json_grammar(schema: dict[str, Any]) -> GrammarSource:
    return GrammarSource(f"start: {json_rule(schema)}")


def regex_grammar(pattern: str) -> GrammarSource:
    r"""`\d` and `\w` are ASCII, as in JSON Schema. A model would pick any script's digits."""
    return GrammarSource(f"start: /{regex_to_lark(pattern, 'dw')}/")


def choice_grammar(texts: Sequence[str]) -> GrammarSource:
    return GrammarSource("start: CHOICE\nCHOICE: " + " | ".join(map(literal, texts)))


def lark_grammar(text: str) -> GrammarSource:
    return GrammarSource(text + "\n")
