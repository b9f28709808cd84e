"""Which wire format answers a message: its path decides, or its body where there is no path."""

from collections.abc import Callable
from functools import partial
from typing import Any

from inf2serve.errors import RequestError
from inf2serve.protocols import tokens
from inf2serve.protocols.anthropic.reply import MessagesReply, count_tokens
from inf2serve.protocols.message import Message
from inf2serve.protocols.model import Model
from inf2serve.protocols.names import OPEN_PATHS, TGI_ROOT
from inf2serve.protocols.openai.chat import ChatReply
from inf2serve.protocols.openai.completions import CompletionReply
from inf2serve.protocols.openai.models import ModelsReply
from inf2serve.protocols.openai.responses import ResponsesReply, count_input_tokens
from inf2serve.protocols.openai.text_generation import TextGenerationReply, is_from_text_generation
from inf2serve.protocols.prompt import PromptReply
from inf2serve.protocols.reply import JSON, Reply
from inf2serve.protocols.text import TextReply
from inf2serve.protocols.tgi import InputsReply, describe_model

Format = Callable[[dict[str, Any], Model], Reply]


def _chat(values: dict[str, Any], model: Model) -> Reply:
    return (TextGenerationReply if is_from_text_generation(values) else ChatReply)(values, model)


FORMATS_BY_PATH: dict[str, Format] = {
    "v1/chat/completions": _chat,
    "v1/completions": CompletionReply,
    "v1/responses": ResponsesReply,
    "v1/responses/input_tokens": count_input_tokens,
    "v1/messages": MessagesReply,
    "v1/messages/count_tokens": count_tokens,
    TGI_ROOT: InputsReply,
    "generate": partial(InputsReply, streams=False),
    "generate_stream": partial(InputsReply, streams=True),
    "tokenize": tokens.tokenize,
    "detokenize": tokens.detokenize,
    "chat_tokenize": tokens.tokenize_chat,
}
FORMATS_BY_KEY: dict[str, Format] = {
    "messages": _chat,
    "inputs": InputsReply,
    "input": ResponsesReply,
    "tokens": tokens.detokenize,
    "model": CompletionReply,
    "prompt": PromptReply,
}
"""For a path that names no format: the first of these keys that is in the body decides."""


def parse(message: Message, model: Model) -> Reply:
    """The reply to a message, with the requests that it waits for. Raises `RequestError`."""
    path, model = message.route, model.serving(message)
    if path in FORMATS_BY_PATH:
        body = message.read_json()
        # On TorchServe 0.11, only this key tells Anthropic's two routes apart.
        only_counts = message.path is None and "max_tokens" not in body
        return _parse_json(count_tokens if only_counts else FORMATS_BY_PATH[path], body, model)
    if path == "v1/models" or _may_ask_for_models(message):
        return ModelsReply(model, name=None)
    if path.startswith("v1/models/"):
        return ModelsReply(model, name=path.removeprefix("v1/models/"))
    if path == "info":
        return describe_model(model)
    if path in OPEN_PATHS:
        return _parse_by_body(message.read(), model)
    known = ", ".join([*FORMATS_BY_PATH, "v1/models", "info"])
    raise RequestError(f"There is no {path[:100]!r} here; the routes are {known}", status=404)


def _may_ask_for_models(message: Message) -> bool:
    """TorchServe 0.11 hides the path. OpenAI's client asks for the list with an empty GET."""
    return message.path is None and not message.body and message.headers.get("accept") == JSON


def _parse_json(make_reply: Format, body: dict[str, Any], model: Model) -> Reply:
    """`model` may be any text, unless there are adapters: then a typo would pick the wrong one."""
    name = body.get("model")
    if model.abilities.adapters and isinstance(name, str):
        model = model.named(name, "model")
    return make_reply(body, model)


def _parse_by_body(body: str | dict[str, Any], model: Model) -> Reply:
    if isinstance(body, str):
        return TextReply(body, model)
    for key, make_reply in FORMATS_BY_KEY.items():
        if key in body:
            return _parse_json(make_reply, body, model)
    raise RequestError("the body needs one of prompt, messages or inputs", "prompt")
