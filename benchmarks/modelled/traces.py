"""Made-up traffic. Its sizes, and how much of a reply repeats earlier text, are assumptions."""

import math
from collections.abc import Generator
from random import Random
from typing import NamedTuple

from benchmarks.modelled.devices import FIRST_WORD, SIZES, Script
from inf2serve.engine.request import Request, Sampling

END = 1
MAX_LENGTH = 4096
QUOTE_TOKENS, ECHO_TOKENS, ECHO_CHANCE = 10, 3, 0.1
"""A quote can be drafted. An echo only looks as if one had begun, and so wastes a draft."""


class Trace(NamedTuple):
    shared: int
    """Tokens at the start of every conversation."""
    turns: range
    new: int | range
    """Tokens that a turn adds: a log-normal's mean, or an even spread."""
    reply: int
    quoted: float
    """The share of a reply that repeats its prompt."""
    penalized: float = 0.0
    """The share of requests that need their logits on the host."""
    tail_rate: float = 0.0
    """The share of draws that fall beyond the device's candidates."""
    conversations_per_client: int = 3


TUNED_TO = {
    "chat": Trace(1000, range(3, 10), 80, 200, 0.1),
    "rag": Trace(300, range(1, 2), range(1200, 3200), 150, 0.4),
    "unshared": Trace(0, range(1, 2), 500, 250, 0.05),
}
HELD_OUT = {
    "agent": Trace(1800, range(5, 20), 120, 40, 0.3, conversations_per_client=1),
    "classify": Trace(600, range(1, 2), 150, 8, 0),
    "stories": Trace(0, range(1, 2), 40, 700, 0, penalized=0.1, tail_rate=0.008),
    "crowded chat": Trace(200, range(3, 10), 80, 200, 0.1, conversations_per_client=10),
    "penalized chat": TUNED_TO["chat"]._replace(penalized=1),
}


def conversation(trace: Trace, number: int, script: Script) -> Generator[Request, list[int], None]:
    """Yields each turn, and is sent the reply to it."""
    random = Random(number)
    history = _words(Random("shared"), trace.shared)
    sampling = Sampling(0.8, top_p=0.9, presence_penalty=0.5 * (random.random() < trace.penalized))
    for _ in range(random.choice(trace.turns)):
        new = random.choice(trace.new) if isinstance(trace.new, range) else _size(random, trace.new)
        prompt, length = history + _words(random, new), _size(random, trace.reply)
        if len(prompt) + length >= MAX_LENGTH:
            return
        script.add(prompt, [*_reply(random, prompt, length - 1, trace.quoted), END])
        history = prompt + (yield Request(prompt, length + 8, sampling, frozenset({END})))


def _words(random: Random, count: int) -> list[int]:
    return random.choices(range(FIRST_WORD, SIZES.vocab), k=count)


def _size(random: Random, mean: int) -> int:
    return min(4 * mean, max(2, round(random.lognormvariate(math.log(mean) - 0.18, 0.6))))


def _reply(random: Random, prompt: list[int], length: int, quoted: float) -> list[int]:
    other_tokens = 1 + ECHO_CHANCE * (ECHO_TOKENS - 1)
    quote_chance = quoted * other_tokens / (QUOTE_TOKENS * (1 - quoted) + quoted * other_tokens)
    reply: list[int] = []
    while len(reply) < length:
        start = random.randrange(len(prompt))
        if random.random() < quote_chance:
            reply += prompt[start : start + QUOTE_TOKENS]
        elif random.random() < ECHO_CHANCE:
            reply += prompt[start : start + ECHO_TOKENS]
        else:
            reply += _words(random, 1)
    return [FIRST_WORD if token == END else token for token in reply[:length]]
