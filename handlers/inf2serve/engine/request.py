"""What the engine is asked, and what it answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from inf2serve.engine.grammar import Grammar

Finish = Literal["stop", "length", "error"]

COLDEST = 1e-5
"""Temperatures below this are greedy, as their distribution is in all but name."""
MOST_OVERTAKEN = 32
"""A request that this many later ones have overtaken goes next, whatever its priority."""


@dataclass(frozen=True)
class Sampling:
    """How to choose each token. The defaults are greedy, with every filter and penalty off."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    """A bias of minus infinity forbids its token."""
    min_tokens: int = 0
    """The request's stop tokens are forbidden until it has generated this many tokens."""

    @property
    def is_greedy(self) -> bool:
        return self.temperature < COLDEST or self.top_k == 1 or self.top_p == 0


@dataclass(frozen=True, eq=False)
class Request:
    """One text to generate. The prompt is not empty, and fits the runner's abilities."""

    prompt: Sequence[int]
    max_new_tokens: int
    sampling: Sampling = Sampling()
    stop_tokens: frozenset[int] = frozenset()
    logprobs: int | None = None
    """Score each new token, and list this many of the likeliest tokens beside it."""
    score_prompt: bool = False
    grammar: "Grammar | None" = None
    group: object = field(default_factory=object)
    """The choices of one body share a group. Groups take turns for slots."""
    history_bias: Callable[[Sequence[int]], Mapping[int, float]] | None = None
    """Given every token so far, prompt included: what to add to the next token's logits."""
    priority: int = 0
    """Of the requests that wait for a slot, the one with the lowest number gets it."""
    scope: str = ""
    """A request reuses a cached prefix only from its own scope and adapter."""
    adapter: int = 0
    """0 for the base model, or 1 more than an index into `Abilities.adapters`."""


class Score(NamedTuple):
    """Log-probabilities under the model itself, before temperature, penalties and filters."""

    logprob: float
    top: list[tuple[int, float]]


class Event(NamedTuple):
    """One new token of a request, its end, or both. Nothing follows an event with a `finish`."""

    request: Request
    token: int | None = None
    score: Score | None = None
    finish: Finish | None = None
    error: str = ""
    prompt_scores: Sequence[Score] = ()
    """In the first event: the score of each prompt token after the first."""
    cached_tokens: int = 0
    """In the first event: how many of the prompt's tokens were cached already."""
    drafted: int = 0
    accepted: int = 0
    """Both are 1 if a draft predicted this token, and only `drafted` is if it was wrong."""
