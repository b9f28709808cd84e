"""A user's own prompts and chats: plain text, OpenAI's messages and batch files, or ShareGPT."""

import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from inf2serve.errors import SetupError
from inf2serve.tools.bench.load import Body, Conversation
from inf2serve.tools.lines import check_text, parse_json, read_lines

MESSAGE_KEYS = ("messages", "conversations", "conversation")
OPTION_KEYS = (
    *("max_tokens", "max_completion_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "n"),
    *("stop", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias"),
    *("logprobs", "top_logprobs", "tools", "tool_choice", "parallel_tool_calls", "response_format"),
    *("min_tokens", "ignore_eos", "stop_token_ids", "typical_p", "structured_outputs"),
    *("chat_template_kwargs", "reasoning_effort", "verbosity"),
)
READ_KEYS = {*MESSAGE_KEYS, *OPTION_KEYS, "prompt", "system"}
"""Outside a batch file's `body`, any other key is taken for the data set's own, such as an id."""
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model"], "assistant"),
}


def read_dataset(path: Path, count: int, max_turns: int | None) -> list[Conversation]:
    """The file's first `count` conversations, or all if it has fewer."""
    conversations, num_empty, unread = [], 0, set[str]()
    for place, entry in _read_entries(path):
        try:
            entry = _as_object(entry)
            conversation = _conversation(entry, max_turns)
        except ValueError as error:
            raise SetupError(f"{path}, {place}: {error}") from None
        unread |= set() if "body" in entry else entry.keys() - READ_KEYS
        if conversation:
            conversations.append(conversation)
        else:
            num_empty += 1
        if len(conversations) == count:
            break
    if not conversations:
        raise SetupError(f"{path} holds no prompt")
    if num_empty:
        print(f"Entries left out, as they have no user's message: {num_empty}", file=sys.stderr)
    if unread:
        names = ", ".join(repr(key[:40]) for key in sorted(unread)[:20])
        print(f"Keys that are not sent: {names}", file=sys.stderr)
    return conversations


def _read_entries(path: Path) -> Iterator[tuple[str, Any]]:
    """The name decides between text and JSON, since a prompt can look like either."""
    is_text, lines = path.suffix.lower() == ".txt", read_lines(path)
    for index, (number, line) in enumerate(lines):
        is_array = not (is_text or index) and line.lstrip().startswith("[")
        try:
            if is_array:
                items = parse_json(_join(chain([(number, line)], lines)))
                yield from ((f"entry {place}", item) for place, item in enumerate(items, 1))
            else:
                yield f"line {number}", check_text(line) if is_text else parse_json(line)
        except ValueError as error:
            place = "" if is_array else f", line {number}"
            hint = "" if is_text or index else ". A file of plain prompts must be named *.txt"
            raise SetupError(f"{path}{place}: {error}{hint}") from None


def _join(lines: Iterator[tuple[int, str]]) -> str:
    """Blank lines are put back, so that an error has the right line number."""
    parts, last = [], 1
    for number, line in lines:
        parts += ["\n" * (number - last), line]
        last = number
    return "".join(parts)


def _as_object(entry: Any) -> Body:
    if isinstance(entry, str):
        return {"prompt": entry}
    if not isinstance(entry, dict):
        raise ValueError("must be a JSON object or a string")
    usual = {"max_new_tokens": "max_tokens"}
    return {usual.get(key.lower(), key.lower()): value for key, value in entry.items()}


def _conversation(entry: Body, max_turns: int | None) -> Conversation | None:
    if "body" in entry:
        body = entry["body"]
        if not (isinstance(body, dict) and body.keys() & {"messages", "prompt"}):
            raise ValueError("body needs messages or a prompt; only chat and completions replay")
        return Conversation(body)
    options = {key: entry[key] for key in OPTION_KEYS if entry.get(key) is not None}
    system = [{"role": "system", "content": entry["system"]}] if entry.get("system") else []
    for key in MESSAGE_KEYS:
        if entry.get(key) is not None:
            if not isinstance(entry[key], list):
                raise ValueError(f"{key} must be a list of messages")
            return _chat([*system, *map(_message, entry[key])], options, max_turns)
    if not isinstance(entry.get("prompt"), str):
        raise ValueError("needs a prompt that is a string, or messages, conversations or body")
    if not entry["prompt"].strip():
        return None
    if system:
        return _chat([*system, {"role": "user", "content": entry["prompt"]}], options, max_turns)
    return Conversation({"prompt": entry["prompt"]} | options)


def _message(message: Any) -> Body:
    if isinstance(message, dict) and message.keys() >= {"from", "value"}:
        message = {"role": message["from"], "content": message["value"]}
    if not (isinstance(message, dict) and "role" in message):
        raise ValueError("each message needs role and content, or from and value")
    if not (role := ROLES.get(str(message["role"]).strip().lower())):
        raise ValueError(f"the role {str(message['role'])[:40]!r} is none of {', '.join(ROLES)}")
    message.pop("weight", None)  # Only fine-tuning reads it.
    return message | {"role": role}


def _chat(messages: list[Body], options: Body, max_turns: int | None) -> Conversation | None:
    """A reply is asked for wherever the assistant spoke, and after a last message of the user's."""
    roles = [message["role"] for message in messages]
    if "user" not in roles:
        return None
    # ShareGPT cuts long chats anywhere, and many templates refuse one that a reply begins.
    first = roles.index("user")
    messages = [each for each in messages[:first] if each["role"] != "assistant"] + messages[first:]
    roles = [message["role"] for message in messages] + ["assistant"]
    turns = [
        index
        for index in range(1, len(roles))
        if roles[index] == "assistant" and roles[index - 1] in ("user", "tool")
    ]
    return Conversation({"messages": messages} | options, turns[:max_turns])
