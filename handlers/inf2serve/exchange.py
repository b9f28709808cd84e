"""One message's life, from its arrival until its reply has been read."""

import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

from pydantic_core import to_json

from inf2serve.engine.request import Event
from inf2serve.errors import RequestError
from inf2serve.protocols.message import Message
from inf2serve.protocols.names import EAGER_HEADER, TICKET_HEADER
from inf2serve.protocols.refusals import error_for_path, error_status
from inf2serve.protocols.reply import JSON, Reply, Usage

CHUNK_BYTES = 2**19
"""The most in one chunk, unless its transport takes a reply only whole."""


class Chunk(NamedTuple):
    """The next part of a reply. The status and type count only in the first."""

    body: bytes
    is_last: bool
    status: int
    content_type: str
    needs_reset: bool = False
    """The reply failed, and only a broken connection will make its client see that."""


class Summary(NamedTuple):
    """How one exchange went, for metrics and for the gateway."""

    ticket: str
    """The gateway's name for the request."""
    outcome: str
    status: int
    error: bytes
    """The body that goes with an error status, even if the reply had begun with a 200."""
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    first_token_seconds: float | None
    per_token_seconds: float | None


class Exchange:
    def __init__(self, message: Message, parsing: Future[Reply]) -> None:
        self.awaited: Future[Any] | None = parsing
        """What has to be done before the engine gets its requests: parsing, then its grammar."""
        self.reply: Reply | None = None
        self.error: RequestError | None = None
        self.arrived = self.written_at = time.monotonic()
        self._ticket = message.headers.get(TICKET_HEADER, "")
        self._route = message.route
        self._is_eager = EAGER_HEADER in message.headers
        self._whole_bytes = message.whole_bytes
        self._parts: Iterator[bytes] | None = None
        self._unread = bytearray()
        self._has_begun = self._has_said_anything = False
        self._first_token = self._last_token = 0.0
        self._drafted = self._accepted = 0

    @property
    def is_finished(self) -> bool:
        """It needs nothing more from the engine."""
        return bool(self.error or (self.reply and self.reply.is_complete))

    @property
    def is_behind(self) -> bool:
        """It had more to say than its last chunk held."""
        return bool(self._parts or self._unread)

    @property
    def num_unread(self) -> int:
        return len(self._unread)

    def hear(self, event: Event, now: float) -> None:
        self._first_token, self._last_token = self._first_token or now, now
        self._drafted += event.drafted
        self._accepted += event.accepted

    def write(self, seconds: float) -> None:
        """Spend about this long on turning what is new into the next chunk's bytes."""
        if self.error or not (self.reply and self._can_speak) or self.reply.is_written:
            return
        if self._unread and not self._whole_bytes:
            return
        self.written_at = time.monotonic()
        self._parts = self._parts or self.reply.write()
        for part in self._parts:
            self._unread += part
            if self._whole_bytes and len(self._unread) > self._whole_bytes:
                raise RequestError(
                    f"The reply is over {self._whole_bytes} bytes, which is all that one gRPC "
                    "message can hold; ask for less, or send the request over HTTP"
                )
            is_full = len(self._unread) >= CHUNK_BYTES and not self._whole_bytes
            if is_full or time.monotonic() > self.written_at + seconds:
                return
        self._parts = None

    def read(self) -> Chunk | None:
        if self.error:
            return self._read_error(self.error)
        if not (self.reply and self._can_speak):
            return None
        if self._whole_bytes and not self.reply.is_written:
            return None
        size = self._whole_bytes or CHUNK_BYTES
        body, self._has_begun = bytes(self._unread[:size]), True
        del self._unread[:size]
        self._has_said_anything |= bool(body)
        is_last = self.reply.is_written and not self._unread
        return Chunk(body, is_last, 200, self.reply.content_type)

    def summarize(self) -> Summary:
        if self.error:
            outcome = "refused" if self.error.status < 500 else "failed"
        else:
            outcome = "completed" if self.is_finished and not self.is_behind else "cancelled"
        choices = self.reply.choices if self.reply else []
        gaps = max((len(choice.tokens) for choice in choices), default=0) - 1
        return Summary(
            self._ticket,
            outcome,
            *(self._refusal(self.error) if self.error else (200, b"")),
            *(self.reply.usage if self.reply and self._first_token else Usage()),
            self._drafted,
            self._accepted,
            self._first_token - self.arrived if self._first_token else None,
            (self._last_token - self._first_token) / gaps if gaps > 0 else None,
        )

    @property
    def _can_speak(self) -> bool:
        """Not until the first token, so that a failure up to then gets its true status."""
        may_begin = bool(self._first_token) or self._is_eager
        return self.is_finished or (may_begin and not self._whole_bytes)

    def _refusal(self, error: RequestError) -> tuple[int, bytes]:
        return error_status(error, self._route), to_json(error_for_path(error, self._route))

    def _read_error(self, error: RequestError) -> Chunk:
        status, body = self._refusal(error)
        if not (self.reply and self._has_begun):
            return Chunk(body, True, status, JSON)
        if self._is_eager and not self._has_said_anything:
            return Chunk(b"", True, status, JSON)
        # The last chunk may have ended inside an event, and the error must not join that event.
        body = b"\n\n" * self.is_behind + self.reply.failure(error)
        return Chunk(body, True, status, JSON, self.reply.hides_failures)
