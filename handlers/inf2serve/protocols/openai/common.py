"""What completions and chat share: their options, and the envelope around their choices."""

import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

from pydantic import Field

from inf2serve import __version__
from inf2serve.config import Count
from inf2serve.engine.choice import Choice
from inf2serve.errors import RequestError
from inf2serve.protocols import limits
from inf2serve.protocols.fields import Fields, Options
from inf2serve.protocols.model import Model
from inf2serve.protocols.reply import Delta, Reply
from inf2serve.protocols.structured import Constraint, Guides, ResponseFormat, only_constraint
from inf2serve.protocols.writing import LazyArray, write_event

NumChoices = Annotated[Count, Field(le=limits.CHOICES)]

VLLM_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "bad_words": ([],),
    "early_stopping": (False,),
    "guided_whitespace_pattern": (),
    "kv_transfer_params": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "mm_processor_kwargs": ({},),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "spaces_between_special_tokens": (False, True),  # vLLM's fast tokenizers add none either way.
    "structural_tag": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
}


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    """vLLM's addition, which load tools send: the usage so far, in every event."""
    include_obfuscation: bool = False
    """Padding for events, which is no part of the answer. None is sent."""


class Labels(Fields):
    """Labels for a provider's records, and hints for its servers. They change no reply."""

    user: str = ""
    metadata: dict[str, Any] = {}
    client_metadata: dict[str, Any] = {}
    request_id: str = ""
    safety_identifier: str = ""
    store: bool = False
    service_tier: str = ""
    prompt_cache_key: str = ""
    prompt_cache_options: dict[str, Any] = {}
    prompt_cache_retention: str = ""


class ServerOptions(Options, Guides):
    """What all of OpenAI's and Anthropic's bodies take."""

    model: str = ""
    """Routing has read it already."""
    stream: bool = False
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None

    def tokens_to_keep(self, model: Model) -> int | None:
        """How many of a prompt's last tokens are wanted. -1 asks for as many as leave room."""
        if self.truncate_prompt_tokens == 0:
            raise RequestError("must be -1, or 1 or more", "truncate_prompt_tokens")
        if self.truncate_prompt_tokens != -1:
            return self.truncate_prompt_tokens
        abilities = model.abilities
        room = abilities.max_length - (self.token_limit or 1)
        if room < 1:
            raise RequestError("leaves no room for a prompt", "max_tokens")
        return min(room, abilities.max_prompt_length)


class OpenAIBody(ServerOptions, Labels):
    n: NumChoices = 1
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")

    @property
    def constraint(self) -> Constraint | None:
        return only_constraint(self.response_format.constraints("response_format") + self.guides)


class OpenAIReply(Reply):
    id_prefix: str
    whole_object: str
    stream_object: str

    def __init__(self, choices: Sequence[Choice], body: OpenAIBody, model: Model) -> None:
        super().__init__(choices, body.stream)
        self.tokenizer = model.tokenizer
        self._stream_options = body.stream_options
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.stream_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model.name,
            "system_fingerprint": f"inf2serve-{__version__}",
        }

    def entry(self, delta: Delta) -> dict[str, Any]:
        """A member of `choices`. In a whole reply, the delta is all of its choice."""
        raise NotImplementedError

    def stop_reason(self, choice: Choice) -> dict[str, Any]:
        """vLLM's addition to an entry: the request's own stop string or token, if one ended it."""
        if choice.finish != "stop":
            return {}
        reason = choice.stop_string or choice.tokens[-1].token
        return {} if reason in self.tokenizer.stop_tokens else {"stop_reason": reason}

    def returned(self) -> Sequence[Choice]:
        return self.choices

    def whole(self) -> Any:
        deltas = [Delta(i, each, each.tokens, True) for i, each in enumerate(self.returned())]
        choices = LazyArray(map(self.entry, deltas), batch=1)
        return self._envelope | {"choices": choices, "usage": self._usage()}

    def stream(self, delta: Delta) -> Iterable[bytes]:
        event, options = self._envelope | {"choices": [self.entry(delta)]}, self._stream_options
        if options.include_usage:
            event["usage"] = self._usage() if options.continuous_usage_stats else None
        return write_event(event)

    def end_stream(self) -> Iterator[bytes]:
        if self._stream_options.include_usage:
            yield from write_event(self._envelope | {"choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    def _usage(self) -> dict[str, Any]:
        usage = self.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.generated_tokens,
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
