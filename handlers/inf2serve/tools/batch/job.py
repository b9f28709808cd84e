"""One line of a batch file: the request that it holds, and the result that answers it."""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import msgspec
from pydantic_core import from_json, to_json

from inf2serve.errors import suggest
from inf2serve.protocols.names import OPEN_PATHS, PROMPT_FIELDS
from inf2serve.tools.lines import parse_json

ID_PREFIX = "batch_req_"
FIRST_FIELDS = ("model", "cache_salt", *PROMPT_FIELDS)
"""A body is written with these first, so sorting the bodies brings shared prefixes together."""
STREAM_FIELDS = ("stream", "stream_options")
"""A result holds the whole reply, which these do not change."""
AZURE_PATHS = ("chat/completions", "completions", "responses")
"""Azure's batch files leave out the /v1."""
CUSTOM_ID_CHARACTERS = 1024


class Job(NamedTuple):
    line: int
    id: str
    """A digest of the request and its model, by which a later run knows the result."""
    custom_id: str | int
    path: str
    body: bytes


class BatchResult(NamedTuple):
    line: int
    record: dict[str, Any]
    """In OpenAI's output format."""
    failure: str = ""


class Target(Protocol):
    """What answers the jobs."""

    name: str | None
    """The model, unless each body chooses it."""

    def started(self) -> AbstractContextManager[object]:
        """Do the slow setup, which a run with nothing left to answer skips."""

    def run(self, jobs: Iterator[Job], record: Callable[[BatchResult], None]) -> None:
        """Take jobs as there is room, and `record` one result for each."""


class BadLine(Exception):
    def __init__(self, code: str, message: str, custom_id: str | int | None = None) -> None:
        super().__init__(message)
        self.code, self.custom_id = code, custom_id


def read_job(line: int, text: str, served: str | None, model: str | None) -> Job:
    """`served` is the target's name, and `model` replaces the body's. Raises `BadLine`."""
    try:
        entry = parse_json(text)
    except ValueError as error:
        raise BadLine("invalid_json_line", str(error)) from None
    if not isinstance(entry, dict):
        raise BadLine("invalid_json_line", "must be a JSON object with custom_id, url and body")
    custom_id, url, body = entry.get("custom_id"), entry.get("url"), entry.get("body")

    def invalid(field: str, wanted: str) -> BadLine:
        known = None if field == "custom_id" else custom_id
        if field in entry:
            return BadLine("invalid_request", f"{field} must be {wanted}", known)
        typos = [key for key in entry if suggest(key[:100], [field])]
        hint = f", but has {typos[0][:100]!r}" if typos else ""
        return BadLine("missing_required_parameter", f"the line has no {field}{hint}", known)

    if type(custom_id) not in (str, int) or not 0 < len(str(custom_id)) <= CUSTOM_ID_CHARACTERS:
        raise invalid("custom_id", f"a string of 1 to {CUSTOM_ID_CHARACTERS} characters")
    if str(entry.get("method") or "POST").strip().upper() != "POST":
        raise invalid("method", "POST")
    # Only a plain path passes, so no line can send the API key anywhere else.
    if not (isinstance(url, str) and _is_path(url)):
        raise invalid("url", "a path such as /v1/chat/completions")
    if not isinstance(body, dict):
        raise invalid("body", "a JSON object")

    path = url.strip().strip("/").lower()
    path = f"v1/{path}" if path in AZURE_PATHS else path
    body |= {"model": model} if model else {}
    keys = [*FIRST_FIELDS, *body]
    body = {key: body[key] for key in keys if key in body and key not in STREAM_FIELDS}
    # With keys sorted, since a program that saves the file again may change their order.
    request = [str(custom_id), path, served or body.get("model"), body]
    digest = _digest(msgspec.json.encode(request, order="sorted"))
    if path in OPEN_PATHS and "prompt" in body:  # The one format that streams unless told not to.
        body["stream"] = False
    assert custom_id is not None
    return Job(line, digest, custom_id, path, to_json(body))


def replied(job: Job, status: int, reply: bytes, request_id: str = "") -> BatchResult:
    """As with OpenAI, a refusal is a `response` with its status, and `error` stays null."""
    try:
        body = from_json(reply, allow_inf_nan=False, cache_strings=False)
    except ValueError:
        body = None
    if not isinstance(body, dict | list):
        text = reply[:200].decode(errors="replace")
        return unanswered(job, "invalid_response", f"HTTP {status}, and not JSON: {text!r}")
    response = {"status_code": status, "request_id": request_id or job.id, "body": body}
    record = {"id": job.id, "custom_id": job.custom_id, "response": response, "error": None}
    failure = "" if status == 200 else f"HTTP {status}: {error_message(reply)}"
    return BatchResult(job.line, record, failure)


def unanswered(job: Job, code: str, message: str) -> BatchResult:
    return _error(job.line, job.id, job.custom_id, code, message)


def rejected(line: int, error: BadLine) -> BatchResult:
    return _error(line, _rejection_id(line), error.custom_id, error.code, str(error))


def is_rejection(record: dict[str, Any]) -> bool:
    """Whether `rejected` wrote this record."""
    line = record["error"].get("line") if isinstance(record["error"], dict) else None
    return isinstance(line, int) and record["id"] == _rejection_id(line)


def error_message(reply: bytes) -> str:
    try:
        return str(from_json(reply)["error"]["message"])[:300]
    except (ValueError, LookupError, TypeError):
        return " ".join(reply[:300].decode(errors="replace").split())


def _error(line: int, id: str, custom_id: str | int | None, code: str, message: str) -> BatchResult:
    error = {"code": code, "message": message, "line": line}
    record = {"id": id, "custom_id": custom_id, "response": None, "error": error}
    return BatchResult(line, record, message)


def _is_path(url: str) -> bool:
    return bool(re.fullmatch(r"/?[\w-]+(/[\w-]+)*/?", url.strip(), re.ASCII))


def _rejection_id(line: int) -> str:
    return _digest(b"%d" % line)


def _digest(data: bytes) -> str:
    return ID_PREFIX + hashlib.sha256(data).hexdigest()[:32]
