"""What a chat reply may consist of: thinking, then an answer or tool calls.

llguidance's lexer takes the longest match and never goes back, which shapes these rules.
"""

import json
from dataclasses import dataclass
from typing import NamedTuple

from inf2serve.engine.markers import THINKING
from inf2serve.engine.matcher.answers import AnswerSchema
from inf2serve.engine.matcher.source import GrammarSource, ToolSchema, literal
from inf2serve.engine.tokenizer import Tokenizer
from inf2serve.protocols.openai.call_formats import CallFormat
from inf2serve.protocols.openai.tools import Toolbox

_TERMINALS = r"""
ANY: /(?s:.*)/
SPACE: /[ \t\n]{1,8}/
SPACES: /[ \t\n\r\x0b\x0c]*/
"""
_CALL_TERMINALS = r"""
TYPE_KEY: "\"type\""
FUNCTION: "\"function\""
NAME_KEY: "\"name\""
KEY: /"(parameters|arguments)"/ COLON
BARE_TYPE: TYPE_KEY SPACES ":" SPACES FUNCTION SPACES "," SPACES
BARE_CALL: SPACES "{" SPACES BARE_TYPE? NAME_KEY SPACES ":" SPACES
"""


class Thinking(NamedTuple):
    opener: str
    closer: str
    has_begun: bool
    """True if the prompt has the opener already."""


def thinking_after(prompt: str, prefill: str, tokenizer: Tokenizer) -> Thinking | None:
    """How the model may think, if it may. `prefill` is the start that a client gave the reply."""
    source = tokenizer.chat.source if tokenizer.chat else ""
    for opener, closer in THINKING.items():
        if closer in tokenizer.markers or opener in source or closer in source:
            if prompt.rstrip().endswith(opener) or prefill.rfind(opener) > prefill.rfind(closer):
                return Thinking(opener, closer, has_begun=True)
            if not (prefill or prompt.rstrip().endswith(closer)):
                return Thinking(opener, closer, has_begun=False)
    return None


@dataclass(frozen=True)
class ReplyLayout:
    toolbox: Toolbox
    format: CallFormat
    thinking: Thinking | None
    answer: AnswerSchema | GrammarSource | None
    """The JSON schema or the grammar that an answer has to match, if any."""

    @property
    def allows_text(self) -> bool:
        return self.answer is None and not self.toolbox.must_call

    def grammar(self) -> GrammarSource | None:
        functions, answer = self.toolbox.functions, self.answer
        if not functions and answer is None:
            return None
        if isinstance(answer, GrammarSource) and not (functions or self.thinking):
            return answer
        rules, bodies, nested = [_TERMINALS], [], ""
        if functions:
            rules += self._call_rules()
            bodies.append("calls")
        if self.allows_text:
            bodies.append("TEXT")
        elif answer is not None and not self.toolbox.must_call:
            if isinstance(answer, GrammarSource):
                nested = answer.text
            else:
                rules.append(f"answer: {answer.as_lark()}")
            bodies.append("answer")
        rules.append(f"body: {' | '.join(bodies)}")

        start = "body"
        if thinking := self.thinking:
            opener = "" if thinking.has_begun else f"SPACE? {literal(thinking.opener)}"
            rules.append(f"thought[lazy]: {opener} ANY {literal(thinking.closer)}")
            after = "(body | SPACE answer)" if "answer" in bodies else "body"
            start = f"thought {after}" + ("" if thinking.has_begun else " | body")
        tools = tuple(
            ToolSchema(f"arguments_{i}", each.name, json.dumps(each.parameters), each.strict)
            for i, each in enumerate(functions)
        )
        return GrammarSource("\n".join([f"start: {start}", *rules]), tools, nested)

    def _call_rules(self) -> list[str]:
        form, functions = self.format, self.toolbox.functions
        more = f"({form.between_rule} call)*" if self.toolbox.is_parallel else ""
        rules = [
            _CALL_TERMINALS,
            f"calls: {form.start_rule} call {more} {form.end_rule}",
            "last_text: " + ("TEXT" if self.allows_text and more else "SPACE?"),
        ]
        if self.allows_text:
            rules.append(self._text_rule())
        if form.marker:
            marker = literal(form.marker)
            rules.append(f"MARKER: SPACE? {marker}")
            rules.append(f"opener[lazy]: TEXT {marker}" if self.allows_text else "opener: MARKER")

        # Beside text, a head has to be one lexeme, to outlast it. Beside a JSON answer, its
        # lexemes have to end where the answer's do.
        head = "HEAD" if self.allows_text else "head"
        for i, function in enumerate(functions):
            body = form.head_rule.format(bare=literal(function.name), quoted=_quoted(function.name))
            rules.append(f"{head}_{i}: SPACE? {body}")
        calls = " | ".join(f"{head}_{i} arguments_{i}" for i in range(len(functions)))
        return [*rules, f"call: ({calls}) {form.tail_rule}"]

    def _text_rule(self) -> str:
        """Any text that does not begin as thinking or a call does."""
        openings = [f"SPACES {literal(self.thinking.opener)}"] if self.thinking else []
        if not self.format.needs_marker:
            names = " | ".join(_quoted(each.name) for each in self.toolbox.functions)
            openings.append(f"BARE_CALL ({names})")
        return " & ".join(["TEXT: ANY", *(f"~({opening} ANY)" for opening in openings)])


def _quoted(name: str) -> str:
    return literal(f'"{name}"')
