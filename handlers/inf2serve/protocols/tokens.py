"""Text to token ids and back, as vLLM and TGI offer them. These replies take no slot."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from inf2serve.engine.detokenizer import Detokenizer
from inf2serve.protocols.fields import Fields
from inf2serve.protocols.model import Model, check_text_size
from inf2serve.protocols.openai.chat_body import ChatBody, chat_prompt
from inf2serve.protocols.reply import ReadyReply, Reply
from inf2serve.protocols.tgi import InputsBody
from inf2serve.protocols.writing import LazyArray

BATCH = 1024
"""How many tokens are written in one part."""


class TokenizePromptBody(Fields):
    model: str = ""
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatBody(ChatBody):
    return_token_strs: bool = False


class DetokenizeBody(Fields):
    model: str = ""
    tokens: list[int]


def tokenize(values: dict[str, Any], model: Model) -> Reply:
    """A text that is too long for the model is counted too, so that a client can find out."""
    if "inputs" in values:
        return _tokenize_inputs(InputsBody.parse(values), model)
    body: TokenizeChatBody | TokenizePromptBody
    if "messages" in values:
        body = TokenizeChatBody.parse(values)
        tokens = chat_prompt(body, model, must_fit=False).tokens
    else:
        body = TokenizePromptBody.parse(values)
        check_text_size(body.prompt, "prompt")
        tokens = model.tokenizer.encode(body.prompt, body.add_special_tokens)
    names = LazyArray(map(model.tokenizer.name, tokens), BATCH)
    return ReadyReply(
        {
            "count": len(tokens),
            "max_model_len": model.abilities.max_length,
            "tokens": LazyArray(tokens, BATCH),
            "token_strs": names if body.return_token_strs else None,
        }
    )


def detokenize(values: dict[str, Any], model: Model) -> Reply:
    tokens = DetokenizeBody.parse(values).tokens
    model.check_ids(tokens, "tokens")
    detokenizer = Detokenizer(model.tokenizer, hidden=frozenset())
    return ReadyReply({"prompt": detokenizer.add(*tokens) + detokenizer.flush()})


def tokenize_chat(values: dict[str, Any], model: Model) -> Reply:
    """TGI's `/chat_tokenize`."""
    prompt = chat_prompt(ChatBody.parse(values), model, must_fit=False)
    entries = LazyArray(_spelled(prompt.tokens, model), BATCH)
    return ReadyReply({"tokenize_response": entries, "templated_text": prompt.text})


def _tokenize_inputs(body: InputsBody, model: Model) -> Reply:
    check_text_size(body.inputs, "inputs")
    tokens = model.tokenizer.encode(body.inputs)
    added = model.tokenizer.encode("")
    entries = _spelled(tokens, model, num_added=len(added) * (tokens[: len(added)] == added))
    dropped = max(0, len(tokens) - (body.parameters.truncate or len(tokens)))
    return ReadyReply(LazyArray(islice(entries, dropped, None), BATCH))


def _spelled(tokens: list[int], model: Model, num_added: int = 0) -> Iterator[dict[str, Any]]:
    """Each token's text and its place, in bytes. The first `num_added` stand for no text."""
    detokenizer, start = Detokenizer(model.tokenizer, hidden=frozenset()), 0
    for index, token in enumerate(tokens):
        text = detokenizer.add(token) if index >= num_added else ""
        stop = start + len(text.encode())
        yield {"id": token, "text": text, "start": start, "stop": stop}
        start = stop
