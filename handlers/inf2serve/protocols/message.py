"""An incoming body, and its bytes as text or JSON."""

import email.message
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pydantic_core
import webencodings

from inf2serve.errors import RequestError
from inf2serve.protocols import limits
from inf2serve.protocols.admission import check_body_size

TOO_MANY_VALUES = f"too many JSON values; one body may hold {limits.JSON_VALUES}"


@dataclass(frozen=True)
class Message:
    body: bytes
    headers: Mapping[str, str] = field(default_factory=dict)
    """By lower-case name."""
    path: str | None = None
    """What follows the model's version in the URL, if the server tells."""
    whole_bytes: int | None = None
    """If the reply has to come in one piece, the most that the piece can hold."""

    @property
    def route(self) -> str:
        """The path. Where TorchServe 0.11 hides it, a header still marks Anthropic's clients."""
        if self.path is None and self.body and "anthropic-version" in self.headers:
            return "v1/messages"
        return (self.path or "").strip("/")

    def read(self) -> str | dict[str, Any]:
        """A JSON object if the body is declared or begins as one, and otherwise a text prompt."""
        media_type, text = self._read_text()
        if media_type.endswith("json"):
            return _parse_json(text)
        if not media_type.startswith("text/") and text.lstrip().startswith("{"):
            return _parse_json(text, hint="; to use it as a prompt, send it as text/plain")
        return text.replace("\r\n", "\n").replace("\r", "\n")

    def read_json(self) -> dict[str, Any]:
        """For a route that takes nothing else, whatever type the body is declared as."""
        return _parse_json(self._read_text()[1])

    def _read_text(self) -> tuple[str, str]:
        """The media type, and the decoded body."""
        header = email.message.Message()
        header["content-type"] = self.headers.get("content-type", "application/octet-stream")
        media_type = header.get_content_type()
        if media_type == "application/x-www-form-urlencoded":
            raise RequestError(
                "The body was sent as a form, which loses its text. With curl, send a file with "
                "-T, or add -H 'Content-Type: application/json' or -H 'Content-Type: text/plain'"
            )
        check_body_size(len(self.body))
        text = _decode(self.body, header.get_content_charset("utf-8"))
        if not text:
            raise RequestError("The body is empty; send a prompt as text or JSON")
        return media_type, text


def _decode(body: bytes, charset: str) -> str:
    hint = "save it as UTF-8, or declare its charset in Content-Type"
    try:
        text, _ = webencodings.decode(body, charset, errors="strict")
    except LookupError:
        raise RequestError(f"The charset {charset!r} is unknown", "Content-Type") from None
    except UnicodeDecodeError as error:
        raise RequestError(
            f"The body is not valid {error.encoding} at byte {error.start}; {hint}"
        ) from None
    if "\0" in text:
        raise RequestError(
            f"The body has NUL bytes, as in binary data or UTF-16 with no BOM; {hint}"
        )
    return text


def _parse_json(text: str, hint: str = "") -> dict[str, Any]:
    # Parsing holds the interpreter lock throughout, and is slow on millions of arrays or keys.
    if _has_more_members(text, 2 * limits.JSON_VALUES):
        raise RequestError(TOO_MANY_VALUES + hint)
    try:
        value = pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}{hint}") from None
    if not isinstance(value, dict):
        raise RequestError('The body must be a JSON object, such as {"prompt": "Hello"}')
    _check_values(value)
    return value


def _has_more_members(text: str, limit: int) -> bool:
    """Whether JSON has over `limit` arrays, objects and keys, found without parsing it."""
    if sum(map(text.count, "[{:")) <= limit:
        return False
    outside_strings = "".join(text.replace("\\\\", "").replace('\\"', "").split('"')[::2])
    return sum(map(outside_strings.count, "[{:")) > limit


def _check_values(body: dict[str, Any]) -> None:
    """Bound all the lists and objects at once, since limits on each would multiply."""
    count = len(body)
    for name, value in body.items():
        unvisited = [] if name == "prompt" else [value]  # Its formats bound its token ids.
        while unvisited and count <= limits.JSON_VALUES:
            value = unvisited.pop()
            if isinstance(value, dict | list):
                count += len(value)
                unvisited += value.values() if isinstance(value, dict) else value
        if count > limits.JSON_VALUES:
            raise RequestError(TOO_MANY_VALUES, name[:64])
