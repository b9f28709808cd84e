"""The forms in which models were trained to write tool calls."""

import re
from dataclasses import dataclass, replace

from inf2serve.engine.tokenizer import Tokenizer

_JSON_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"]+)"\s*,'
    r'\s*"(?:parameters|arguments)"\s*:\s*(?=\{)',
    re.ASCII,
)


@dataclass(frozen=True)
class CallFormat:
    """A call is a head that names the function, then its arguments, then a tail.

    The fields that end in `_rule` are Lark, in the terms that chat_grammar.py defines.
    """

    marker: str
    """What announces the calls. Text may come before it."""
    example: str
    """One call, with NAME and ARGUMENTS to fill in."""
    start_rule: str
    between_rule: str
    tail_rule: str
    end_rule: str = "SPACE?"
    head_rule: str = (
        "OPEN_OBJECT (TYPE_KEY COLON FUNCTION COMMA)? NAME_KEY COLON {quoted} COMMA KEY"
    )
    head: re.Pattern[str] = _JSON_HEAD
    """Finds a head in the text. Its one group is the name."""
    closer: str = ""
    """What ends a call, if text may follow it."""
    needs_marker: bool = True

    def write(self, name: str, arguments: str) -> str:
        before, _, after = self.example.partition("ARGUMENTS")
        return before.replace("NAME", name) + arguments + after


LLAMA = CallFormat(
    marker="<|python_tag|>",
    example='{"name": "NAME", "parameters": ARGUMENTS}',
    start_rule="opener?",
    between_rule='";"? MARKER?',
    tail_rule="CLOSE_OBJECT",
    needs_marker=False,
)
PLAIN = replace(LLAMA, marker="", start_rule="", between_rule='";"?')
"""For models that were trained on no format."""
HERMES = CallFormat(
    marker="<tool_call>",
    example='<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>',
    start_rule="opener",
    between_rule="opener",
    tail_rule='CLOSE_OBJECT SPACE? "</tool_call>"',
    end_rule="last_text",
    closer="</tool_call>",
)
MISTRAL = CallFormat(
    marker="[TOOL_CALLS]",
    example='[TOOL_CALLS] [{"name": "NAME", "arguments": ARGUMENTS}]',
    start_rule='opener SPACE? "["',
    between_rule='","',
    tail_rule=r'(COMMA "\"id\"" COLON /"[A-Za-z0-9]{9}"/)? CLOSE_OBJECT',
    end_rule="CLOSE_ARRAY SPACE?",
)
MISTRAL_2025 = CallFormat(
    marker="[TOOL_CALLS]",
    example="[TOOL_CALLS]NAME[ARGS]ARGUMENTS",
    start_rule="opener",
    between_rule="MARKER",
    tail_rule="",
    head_rule='{bare} ("[CALL_ID]" /[A-Za-z0-9]{{9}}/)? "[ARGS]"',
    head=re.compile(r"\A\s*(?:\[TOOL_CALLS\])?\s*(.+?)(?:\[CALL_ID\]\w{9})?\[ARGS\]"),
)


def template_format(source: str) -> CallFormat | None:
    """The format that a chat template teaches, if it lists tools in a form that is known here."""
    if not re.search(r"\btools\b", source):
        return None
    if MISTRAL.marker in source:
        return MISTRAL_2025 if "[ARGS]" in source else MISTRAL
    if HERMES.marker in source:
        has_xml_arguments = "<function=" in source or "<arg_key>" in source
        return None if has_xml_arguments else HERMES
    return LLAMA if '"parameters"' in source else None


def call_format(tokenizer: Tokenizer) -> CallFormat:
    """Where the template is silent, the vocabulary or the family shows the format."""
    if tokenizer.chat and (taught := template_format(tokenizer.chat.tool_source)):
        return taught
    if HERMES.marker in tokenizer.markers or tokenizer.family.startswith("qwen"):
        return HERMES
    if MISTRAL.marker in tokenizer.markers:
        return MISTRAL_2025 if "[ARGS]" in tokenizer.markers else MISTRAL
    return LLAMA if LLAMA.marker in tokenizer.markers else PLAIN
