"""Runs llguidance where a client's grammar can harm nothing but its own request.

A matcher cannot be interrupted, and a deep grammar overflows its stack. So matchers live in a
tree of small processes. The root holds the vocabulary, and forks a child for each grammar. That
child compiles it, and forks a child for each text that follows it. Each process ends when its
connection to the worker closes, or is killed by the kernel when it passes a limit.
"""

import gc
import os
import re
import resource
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NamedTuple

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import gbnf_to_lark

from inf2serve.engine.matcher.arguments import TERMINALS, argument_rules, unenforced
from inf2serve.engine.matcher.source import GrammarSource, ToolSchema

FREE_TEXT = b"\x01\n" * 4
"""Spells a made-up last token, which only free text allows."""
GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)


class Vocabulary(NamedTuple):
    definition: str
    """The tokenizer, as tokenizer.json has it."""
    token_bytes: list[bytes]
    hidden_tokens: frozenset[int]
    """Tokens that match no text."""
    stop_tokens: frozenset[int]


class GrammarLimits(NamedTuple):
    compile_cpu_s: float = 5.0
    memory_bytes: int = 512 * 2**20
    token_cpu_s: float = 0.01
    """What a grammar may spend on a token, on average."""
    saved_cpu_s: float = 0.2
    """How much unspent time it may save up for a slow token."""


class Mask(NamedTuple):
    """The tokens that may come next, or why there are none."""

    bits: bytes = b""
    error: str = ""


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Children leave no zombies.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    worker = Connection(0)
    trie = _Speller(worker.recv()).trie
    gc.freeze()
    # From here on, llguidance's last words could quote a client's grammar.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    worker.send(None)
    _fork_on_demand(worker, partial(_compile, trie))


class _Speller:
    """The vocabulary as `TokenizerWrapper` wants it.

    Left to itself, llguidance lets no text match an added token in angle brackets, such as
    `</think>`, so a grammar would forbid the model its own spelling.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokens = [*vocabulary.token_bytes, FREE_TEXT]
        self.special_token_ids = sorted(vocabulary.hidden_tokens | vocabulary.stop_tokens)
        self.bos_token_id, self.eos_token_id = None, min(vocabulary.stop_tokens, default=0)
        self._special = frozenset(self.special_token_ids)
        self._tokenizer = LLTokenizer(vocabulary.definition, slices=[])
        ends = sorted(vocabulary.stop_tokens) or None
        self.trie = LLTokenizer(TokenizerWrapper(self), eos_token=ends)

    def __call__(self, text: bytes) -> list[int]:
        """The usual tokens for text that a grammar forces."""
        tokens = self._tokenizer.tokenize_bytes(text)
        if self._special.isdisjoint(tokens) and b"".join(self.tokens[t] for t in tokens) == text:
            return tokens
        return self.trie.greedy_tokenize(text.decode())


def _fork_on_demand(worker: Connection, job: Callable[[Connection], None]) -> None:
    """Run `job` in a new child for each connection that the worker hands over."""
    with suppress(EOFError, ConnectionError):
        while True:
            with Connection(recv_handle(worker)) as connection:
                if os.fork() == 0:
                    try:
                        worker.close()
                        job(connection)
                    finally:
                        os._exit(0)
    with suppress(ChildProcessError):
        os.wait()  # With SIGCHLD ignored, this waits for them all, so that none is orphaned.


def _compile(trie: LLTokenizer, worker: Connection) -> None:
    """Answers with the first mask, and the bytes of memory that the grammar takes."""
    source, limits = worker.recv()
    process = psutil.Process()
    before = process.memory_info()
    with suppress(ValueError):  # macOS has no such limit, and a lower one may be in force.
        resource.setrlimit(resource.RLIMIT_AS, (before.vms + limits.memory_bytes,) * 2)
    signal.setitimer(signal.ITIMER_PROF, limits.compile_cpu_s)
    try:
        matcher = _matcher(trie, source, source.tools)
        if matcher.is_error() and source.tools:
            matcher = _matcher(trie, source, list(map(unenforced, source.tools)))
    except Exception as error:  # The reader of GBNF raises a bare Exception.
        worker.send((Mask(error=str(error) or "it is too large"), 0))
        return
    mask = _mask(matcher)
    signal.setitimer(signal.ITIMER_PROF, 0)
    worker.send((mask, process.memory_info().rss - before.rss))
    _fork_on_demand(worker, partial(_follow, matcher, limits))


def _matcher(trie: LLTokenizer, source: GrammarSource, tools: Sequence[ToolSchema]) -> LLMatcher:
    rules = [_as_lark(source.text), *([TERMINALS] if tools else []), *map(argument_rules, tools)]
    if source.answer:
        rules.append(f"answer: %lark {{\n{_as_lark(source.answer)}\n}}")
    # Ten times llguidance's own limits, which refuse grammars that cost little time.
    limits = LLParserLimits(
        max_items_in_row=20_000,
        initial_lexer_fuel=10_000_000,
        step_lexer_fuel=2_000_000,
        step_max_items=500_000,
        verbose_errors=False,
    )
    grammar = LLMatcher.grammar_from_lark("\n".join(rules))
    return LLMatcher(trie, grammar, log_level=0, limits=limits)


def _as_lark(grammar: str) -> str:
    return gbnf_to_lark(grammar) if GBNF_RULE.search(grammar) else grammar


def _follow(matcher: LLMatcher, limits: GrammarLimits, worker: Connection) -> None:
    """Answers each token with the mask for the next, until it has overspent its time."""
    credit_s = limits.saved_cpu_s
    while True:
        token = worker.recv()
        credit_s = min(credit_s + limits.token_cpu_s, limits.saved_cpu_s)
        began = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, credit_s)
        matcher.consume_token(token)
        mask = _mask(matcher)
        credit_s -= time.process_time() - began
        if credit_s <= 0:
            return
        worker.send(mask)


def _mask(matcher: LLMatcher) -> Mask:
    bits = matcher.compute_bitmask()
    if not matcher.is_error():
        return Mask(bits)
    # The lines after the first quote the grammar, except for one with a regex's fault.
    first, *rest = matcher.get_error().split("\n")
    faults = (line.removeprefix("error:") for line in rest if line.startswith("error:"))
    return Mask(error=first + next(faults, ""))
