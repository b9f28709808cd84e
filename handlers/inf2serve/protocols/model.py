"""The served model as the wire formats see it: it turns their options into checked requests."""

import json
import secrets
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import replace
from random import Random
from typing import Any

from inf2serve.config import Settings
from inf2serve.engine.choice import Choice
from inf2serve.engine.grammar import Grammar, GrammarCompiler
from inf2serve.engine.request import Request, Sampling
from inf2serve.engine.tokenizer import Tokenizer
from inf2serve.errors import RequestError, SetupError, suggest
from inf2serve.protocols import limits
from inf2serve.protocols.defaults import Defaults
from inf2serve.protocols.fields import Extras, Options
from inf2serve.protocols.generation import HistoryBias, SequenceBiases
from inf2serve.protocols.message import Message
from inf2serve.protocols.names import SCOPE_HEADER, is_unnamed
from inf2serve.runners.base import Abilities

SEED_BITS = 53
"""A seed that a reply reports has to survive as a number in JavaScript."""


class Model:
    def __init__(
        self,
        name: str,
        tokenizer: Tokenizer,
        abilities: Abilities,
        settings: Settings,
        generation: dict[str, Any],
        source: str = "",
    ) -> None:
        """`source` is the Hugging Face id or the folder that the user gave, if that is known."""
        self.name, self.source, self.tokenizer, self.abilities = name, source, tokenizer, abilities
        if name in abilities.adapters:
            raise SetupError(f"The adapter {name!r} has the model's own name; rename it")
        self.names = [name, *abilities.adapters]
        """What a request may call the model. The index of a name is its `Request.adapter`."""
        self.created = int(time.time())
        self.grammars = GrammarCompiler(tokenizer)
        self._defaults = Defaults(settings, generation)
        self._sequence_biases = SequenceBiases(self._defaults.generation, tokenizer.stop_tokens)
        self._key_scope = ""
        self._whole_bytes: int | None = None
        self._check_defaults()

    def serving(self, message: Message) -> "Model":
        """The same model, with what depends on who sent a message, and how."""
        model = copy(self)
        model._key_scope = message.headers.get(SCOPE_HEADER, "")
        model._whole_bytes = message.whole_bytes
        return model

    def named(self, name: str, field: str) -> "Model":
        """The same model, under the adapter of this name or under none."""
        if name not in self.names:
            if is_unnamed(name) or name == self.source:
                return self
            hint = suggest(name[:100], self.names)
            raise RequestError(f"there is no model {name[:100]!r}{hint}", field, status=404)
        model = copy(self)
        model.name = name
        return model

    def encode(
        self, text: str, field: str, add_special_tokens: bool = True, keep: int | None = None
    ) -> list[int]:
        """A checked prompt. With `keep`, only that many of the text's last tokens are wanted."""
        if keep and keep <= self.abilities.max_prompt_length:
            text = text[-self._max_characters :]
        self.check_length(text, field)
        prompt = self.tokenizer.encode(text, add_special_tokens)
        return self.check_prompt(prompt[-keep:] if keep else prompt, field)

    def check_length(self, text: str, field: str) -> None:
        """Refuse a text that cannot fit, without the cost of tokenizing it."""
        if len(text) > self._max_characters:
            raise self._too_long(f"{len(text)} characters", field)

    def check_prompt(self, prompt: list[int], field: str) -> list[int]:
        if not prompt:
            raise RequestError("the prompt is empty", field)
        if len(prompt) > self.abilities.max_prompt_length:
            raise self._too_long(f"{len(prompt)} tokens", field)
        self.check_ids(prompt, field)
        return prompt

    def check_ids(self, tokens: Collection[int], field: str) -> None:
        vocab_size = self.abilities.vocab_size
        if tokens and (min(tokens) < 0 or max(tokens) >= vocab_size):
            raise RequestError(f"token ids must be from 0 to {vocab_size - 1}", field)

    def choices(
        self, prompts: Sequence[list[int]], options: Options, extras: Extras
    ) -> list[Choice]:
        """`n` choices for each prompt in turn."""
        self.check_ids(options.logit_bias, "logit_bias")
        self.check_ids(options.stop_token_ids, "stop_token_ids")
        if (count := sum(map(len, prompts)) * extras.n) > limits.PROMPT_TOKENS:
            raise RequestError(
                f"the prompts' tokens times n are {count}; the limit is {limits.PROMPT_TOKENS}", "n"
            )
        group = object()
        requests = [self._request(prompt, options, extras, group) for prompt in prompts]
        self._check_abilities(requests[0], extras)
        self._check_logprobs(requests, extras)
        grammar = self._compile(extras, options)
        stops = options.stop or self._defaults.generation.stop_strings
        return [
            Choice(
                _nth(request, index, grammar),
                self.tokenizer,
                stops,
                extras.continues,
                options.skip_special_tokens,
                options.include_stop_str_in_output,
                stops_after=options.min_tokens or 0,
            )
            for request in requests
            for index in range(extras.n)
        ]

    @property
    def _max_characters(self) -> int:
        return self.abilities.max_prompt_length * self.tokenizer.longest_token

    def _too_long(self, size: str, field: str) -> RequestError:
        """Clients search the message for OpenAI's phrase or Anthropic's, so it has both."""
        return RequestError(
            f"the prompt is too long, at {size}. This model's maximum context length is "
            f"{self.abilities.max_prompt_length} tokens",
            field,
            code="context_length_exceeded",
        )

    def _request(
        self, prompt: list[int], options: Options, extras: Extras, group: object
    ) -> Request:
        length, generation = len(prompt), self._defaults.generation
        room = self.abilities.max_length - length
        token_limit = self._defaults.token_limit(options, extras, length)
        token_limit = room if token_limit is None else min(token_limit, room)
        min_tokens, history_bias = options.min_tokens, None
        # With a grammar, the checkpoint's bans could leave no token to choose.
        if extras.grammar is None and min_tokens is None:
            min_tokens = generation.min_tokens(length)
        if extras.grammar is None and generation.biasing_keys:
            history_bias = HistoryBias(
                generation, self._sequence_biases, self.abilities.vocab_size, length, token_limit
            )
        sampling = replace(self._defaults.sampling(options, extras), min_tokens=min_tokens or 0)
        can_seed = not (sampling.is_greedy or self.abilities.library_top_k)
        if extras.reports_seed and can_seed and sampling.seed is None:
            sampling = replace(sampling, seed=secrets.randbits(SEED_BITS))
        ends = frozenset() if options.ignore_eos else self.tokenizer.stop_tokens
        return Request(
            prompt,
            token_limit,
            sampling,
            stop_tokens=ends.union(options.stop_token_ids),
            logprobs=extras.logprobs,
            score_prompt=extras.score_prompt,
            history_bias=_both(history_bias, extras.history_bias),
            group=group,
            priority=options.priority,
            scope=json.dumps([self._key_scope, options.cache_salt]),
            adapter=self.names.index(self.name),
        )

    def _check_defaults(self) -> None:
        """Refuse to load, rather than refuse requests for an option that they never sent."""
        if self.abilities.library_top_k:
            options = Options(temperature=1, max_tokens=1)
            names = self._beyond_device(self._request([0], options, Extras(), None).sampling)
            names = ["manual_seed" if name == "seed" else name for name in names]
            if names := names + self._defaults.generation.biasing_keys:
                raise SetupError(
                    f"{', '.join(names)}, from the config or the checkpoint's "
                    f"generation_config.json: {self._device_limits}; turn one or the other off"
                )

    def _check_abilities(self, request: Request, extras: Extras) -> None:
        if self.abilities.library_top_k:
            names = self._beyond_device(request.sampling)
            names += [extras.logprobs_field] * (extras.logprobs is not None)
            names += [extras.grammar_field] * (extras.grammar is not None)
            names += [extras.history_bias_field] * (extras.history_bias is not None)
            if names:
                raise RequestError(self._device_limits, names[0])
        if extras.score_prompt and not self.abilities.prompt_logits:
            raise RequestError(
                "this device gives log-probabilities for new tokens only, not for the prompt",
                extras.logprobs_field,
            )

    def _beyond_device(self, sampling: Sampling) -> list[str]:
        """The options that a device which gives no logits cannot honour."""
        draws = not sampling.is_greedy
        needs_logits = {
            "seed": draws and sampling.seed is not None,
            "min_p": draws and sampling.min_p,
            "typical_p": draws and sampling.typical_p < 1,
            "top_k": draws and sampling.top_k > self.abilities.library_top_k,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "repetition_penalty": sampling.repetition_penalty != 1,
            "logit_bias": sampling.logit_bias,
            "min_tokens": sampling.min_tokens,
        }
        return [name for name, is_needed in needs_logits.items() if is_needed]

    @property
    def _device_limits(self) -> str:
        return (
            "not available with on_device_sampling, which offers only temperature, top_p, "
            f"and top_k up to {self.abilities.library_top_k}"
        )

    def _check_logprobs(self, requests: Sequence[Request], extras: Extras) -> None:
        if extras.logprobs is None:
            return
        tokens = sum(len(x.prompt) * x.score_prompt + x.max_new_tokens for x in requests)
        limit, hint = limits.LOGPROBS, ""
        if self._whole_bytes:
            limit = self._whole_bytes // limits.LOGPROB_BYTES
            hint = f" in one gRPC message, and {limits.LOGPROBS} over HTTP"
        if (count := tokens * extras.n * (1 + extras.logprobs)) > limit:
            raise RequestError(
                f"the reply could hold {count} of them; the limit is {limit}{hint}",
                extras.logprobs_field,
            )

    def _compile(self, extras: Extras, options: Options) -> Grammar | None:
        """Returns at once. The requests must not run before their grammar is `ready`."""
        if extras.grammar is None:
            return None
        field = extras.grammar_field
        for name in ("ignore_eos", "min_tokens"):
            if getattr(options, name):
                raise RequestError(f"cannot be used with {field}, which has to end", name)
        if len(extras.grammar) > limits.GRAMMAR_CHARACTERS:
            raise RequestError(f"over the limit of {limits.GRAMMAR_CHARACTERS} characters", field)
        return self.grammars.compile(extras.grammar, field)


def check_text_size(text: str, field: str) -> None:
    """Bound a text that is tokenized whole although it may not fit the model."""
    if len(text.encode()) > limits.TOKENIZED_BYTES:
        raise RequestError(
            f"the prompt is too long to tokenize; the limit is {limits.TOKENIZED_BYTES} bytes",
            field,
            code="context_length_exceeded",
        )


_Bias = Callable[[Sequence[int]], Mapping[int, float]]


def _both(first: _Bias | None, second: _Bias | None) -> _Bias | None:
    if first and second:
        return lambda tokens: {**first(tokens), **second(tokens)}
    return first or second


def _nth(request: Request, index: int, grammar: Grammar | None) -> Request:
    """One of a prompt's `n` requests. With a seed they differ, and are the same on every run.

    The first keeps the seed, so that any of them comes again if its own seed is sent.
    """
    sampling = request.sampling
    if sampling.seed is not None and index:
        sampling = replace(sampling, seed=Random(f"{sampling.seed}/{index}").getrandbits(SEED_BITS))
    return replace(request, sampling=sampling, grammar=grammar.copy() if grammar else None)
