"""The little that the gateway reads of a body: its model, priority and prompt's start."""

from contextlib import suppress
from typing import Any, NamedTuple

import webencodings
from msgspec import DecodeError, Raw, defstruct, json

from inf2serve.protocols.names import PROMPT_FIELDS

PROMPT_BYTES = 128 * 1024

_NAMES = ("model", "adapter_id", "priority", "cache_salt", "parameters", *PROMPT_FIELDS)
_Fields = defstruct("_Fields", [(name, Raw, Raw()) for name in _NAMES])
"""The decoder builds no object for these or any other field, so no body is slow to read."""


class Glimpse(NamedTuple):
    model: str | None = None
    adapter_id: str | None = None
    priority: int = 0
    cache_salt: bytes = b""
    prompt: bytes = b""
    """As the body spells it. The next turn of a conversation begins with the same bytes."""


def peek(body: bytes, charset: str) -> Glimpse:
    """Never fails: what is not a JSON object is raw text, or the handler's to refuse."""
    with suppress(DecodeError, ValueError, LookupError, RecursionError):
        fields: Any = json.decode(webencodings.decode(body, charset)[0], type=_Fields)
        options: Any = fields
        if bytes(fields.parameters).startswith(b"{"):  # That is where TGI has them.
            options = json.decode(fields.parameters, type=_Fields)
        parts = b"".join(getattr(fields, name) for name in PROMPT_FIELDS)
        return Glimpse(
            _text(fields.model),
            _text(options.adapter_id),
            _number(options.priority),
            bytes(fields.cache_salt or options.cache_salt)[:256],
            parts[:PROMPT_BYTES].rstrip(b'"] \t\r\n'),
        )
    return Glimpse(prompt=body[:PROMPT_BYTES])


def _text(value: Raw) -> str | None:
    return json.decode(value)[:256] or None if bytes(value).startswith(b'"') else None


def _number(value: Raw) -> int:
    with suppress(DecodeError):
        return json.decode(value, type=int, strict=False)
    return 0
