"""Failures whose message is written for the person who can fix them."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher

CANNOT_START = "inf2serve cannot start: "
"""Begins the line in which a worker gives the cause of a failed load."""
WORKER_COUNT = "minWorkers (under serve, --replicas)"
"""What a message calls the setting for how many copies of a model share the host."""


class SetupError(Exception):
    """The config, checkpoint or machine cannot serve. The message gives the cause and the fix."""


class RequestError(Exception):
    """One request is refused. `field` names the part of its body at fault.

    `code` is OpenAI's name for the cause, where clients branch on one.
    """

    def __init__(
        self, message: str, field: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.field, self.status, self.code = field, status, code

    def about(self, field: str) -> "RequestError":
        """The same error, under another name for its field."""
        message = str(self).removeprefix(f"{self.field}: ")
        return RequestError(message, field, self.status, self.code)


def suggest(word: str, known: Iterable[str]) -> str:
    """A hint to append to a message about an unknown `word`, if it is a slip for a known one."""
    near = sorted(name for name in known if _is_near_miss(word, name))
    nearest = max(near, key=lambda name: _likeness(word, name), default=None)
    return f"; did you mean {nearest}?" if nearest else ""


def _is_near_miss(given: str, name: str) -> bool:
    """Each word has to be close. `min_length` is no slip for `max_length`, but another option."""
    given_words, words = _words(given), _words(name)
    if len(given_words) != len(words):
        return _likeness("".join(given_words), "".join(words)) >= 0.9
    is_each_close = all(_likeness(a, b) > 0.6 for a, b in zip(given_words, words, strict=True))
    return is_each_close and _likeness(given, name) >= 0.75


def _words(name: str) -> list[str]:
    return re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", name)


def _likeness(first: str, second: str) -> float:
    return SequenceMatcher(None, first.lower(), second.lower()).ratio()
