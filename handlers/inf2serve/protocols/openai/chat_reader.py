"""Splits a chat reply's text, as it arrives, into thinking, content and tool calls."""

import string
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from inf2serve.protocols.openai.chat_grammar import ReplyLayout
from inf2serve.protocols.openai.tools import new_call_id


@dataclass
class ReplyParts:
    reasoning: str = ""
    content: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    """In the shape of OpenAI's deltas."""


class ChatReader:
    """The result does not depend on where the text was cut.

    The grammar has checked the calls, so this only has to find their parts. Each state is a
    method that takes what it can of the unread text, and returns the next state, or None to wait.
    """

    def __init__(self, layout: ReplyLayout) -> None:
        self._layout, self._format = layout, layout.format
        self._names = {function.name for function in layout.toolbox.functions}
        self._state: _State = self._before_thinking if layout.thinking else self._before_answer
        self._unread, self._is_last = "", False
        self._parts = ReplyParts()
        self._skips_space = False
        self._depth, self._in_string, self._is_escaped = 0, False, False
        self.num_calls = 0

    @property
    def is_in_call(self) -> bool:
        """Whether the last call's arguments are unfinished."""
        return self._state == self._in_arguments

    def read(self, text: str, is_last: bool) -> ReplyParts:
        """What is new."""
        self._unread += text
        self._is_last, self._parts = is_last, ReplyParts()
        while True:
            if self._skips_space:
                self._unread = self._unread.lstrip(string.whitespace)
                self._skips_space = not self._unread
            if not (state := self._state()):
                return self._parts
            self._state = state

    def _before_thinking(self) -> "_State | None":
        thinking = self._layout.thinking
        assert thinking
        start = self._unread.lstrip(string.whitespace)
        if thinking.has_begun or start.startswith(thinking.opener):
            self._unread = start if thinking.has_begun else start.removeprefix(thinking.opener)
            self._skips_space = True
            return self._in_thinking
        may_think = thinking.opener.startswith(start) and not self._is_last
        return None if may_think else self._before_answer

    def _in_thinking(self) -> "_State | None":
        assert self._layout.thinking
        self._parts.reasoning, is_closed = self._take_until(self._layout.thinking.closer)
        self._skips_space |= is_closed
        return self._before_answer if is_closed else None

    def _before_answer(self) -> "_State | None":
        form, start = self._format, self._unread.lstrip(string.whitespace)
        if not self._names:
            return self._in_answer
        head = None if form.needs_marker else form.head.match(start)
        if (head and head[1] in self._names) or (form.marker and start.startswith(form.marker)):
            return self._in_head
        if not self._is_last and (form.marker.startswith(start) or self._may_be_head(start)):
            return None
        return self._in_text if form.marker and self._layout.allows_text else self._in_answer

    def _may_be_head(self, start: str) -> bool:
        """Whether more text could make this the head of a call that has no marker."""
        if self._format.needs_marker or not start.startswith("{"):
            return False
        start = "".join(start.split())
        names = (name.replace(" ", "") for name in self._names)
        heads = product(["", '"type":"function",'], names, ["parameters", "arguments"])
        return any(
            f'{{{kind}"name":"{name}","{key}":'.startswith(start) for kind, name, key in heads
        )

    def _in_answer(self) -> None:
        self._parts.content, self._unread = self._unread, ""

    def _in_text(self) -> "_State | None":
        """Text that a call may follow."""
        text, is_marked = self._take_until(self._format.marker)
        self._parts.content += text.rstrip(string.whitespace) if self._is_end_of_calls() else text
        return self._in_head if is_marked else None

    def _is_end_of_calls(self) -> bool:
        return self._is_last and self.num_calls > 0

    def _in_head(self) -> "_State | None":
        if not (head := self._format.head.search(self._unread)):
            return None
        self._unread = self._unread[head.end() :]
        call = {"index": self.num_calls, "id": new_call_id(), "type": "function"}
        self._parts.calls.append(call | {"function": {"name": head[1], "arguments": ""}})
        self.num_calls += 1
        return self._in_arguments

    def _in_arguments(self) -> "_State | None":
        if not self._unread:
            return None
        end = self._end_of_arguments()
        arguments, self._unread = self._unread[:end], self._unread[end:]
        if not self._parts.calls:
            self._parts.calls.append({"index": self.num_calls - 1, "function": {}})
        self._parts.calls[-1]["function"]["arguments"] = arguments
        if self._depth:
            return None
        return self._in_tail if self._format.closer else self._in_head

    def _end_of_arguments(self) -> int:
        for end, character in enumerate(self._unread, start=1):
            if self._is_escaped:
                self._is_escaped = False
            elif self._in_string:
                self._is_escaped, self._in_string = character == "\\", character != '"'
            else:
                self._in_string = character == '"'
                self._depth += (character == "{") - (character == "}")
                if not self._depth:
                    return end
        return len(self._unread)

    def _in_tail(self) -> "_State | None":
        _, is_closed = self._take_until(self._format.closer)
        return self._in_text if is_closed else None

    def _take_until(self, marker: str) -> tuple[str, bool]:
        """The text before `marker`, less the whitespace at its end, and whether it was found."""
        text, found, rest = self._unread.partition(marker)
        if found:
            self._unread = rest
            return text.rstrip(string.whitespace), True
        if not self._is_last:
            begun = max(size for size in range(len(marker)) if text.endswith(marker[:size]))
            text = text[: len(text) - begun].rstrip(string.whitespace)
        self._unread = self._unread[len(text) :]
        return text, False


_State = Callable[[], "_State | None"]
