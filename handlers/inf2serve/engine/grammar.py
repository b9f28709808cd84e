"""Output that follows a grammar. llguidance enforces it, in the processes of `matcher/`."""

import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from queue import PriorityQueue
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from inf2serve.engine.matcher import process
from inf2serve.engine.matcher.process import GrammarLimits, Mask, Vocabulary
from inf2serve.engine.matcher.source import (
    GrammarSource,
    choice_grammar,
    lark_grammar,
    regex_grammar,
)
from inf2serve.engine.tokenizer import Tokenizer
from inf2serve.errors import RequestError

__all__ = [
    "Grammar",
    "GrammarCompiler",
    "GrammarSource",
    "choice_grammar",
    "lark_grammar",
    "regex_grammar",
]

LIMITS = GrammarLimits()
QUICK_CPU_S = 0.25
"""A grammar that compiles for longer starts again in a second queue, out of the others' way."""
CACHED_GRAMMARS = 64
CACHED_BYTES = 512 * 2**20
SILENCE_S = 10
"""The limits count CPU time. This one is for a process that is not run at all."""

START = f"import sys; sys.path[:] = sys.argv[1:]; from {process.__name__} import main; main()"
TOO_SLOW = "the grammar takes too much time or memory for each token"


class _Compiled(NamedTuple):
    """A grammar's process ends once neither the cache nor a request holds this."""

    first: Mask
    connection: Connection | None = None
    num_bytes: int = 0


class Grammar:
    """One request's place in a grammar. Once the text is complete, only stop tokens are allowed."""

    def __init__(self, tokenizer: Tokenizer, ready: "Future[_Compiled]") -> None:
        self.ready = ready
        """Done once the grammar can be used, or with a `RequestError`. Cancel it to give up."""
        self._tokenizer = tokenizer
        self._connection: Connection | None = None
        self._mask: Mask | None = None
        self._is_waiting = False

    @property
    def error(self) -> str:
        return self._next_mask().error

    def copy(self) -> "Grammar":
        """The same grammar, at its start."""
        return Grammar(self._tokenizer, self.ready)

    def forbidden(self) -> Tensor:
        """True for each token that cannot come next, which is all of them after an error."""
        tokenizer, mask = self._tokenizer, self._next_mask()
        if mask.error:
            return torch.ones(tokenizer.vocab_size, dtype=torch.bool)
        allowed = np.unpackbits(np.frombuffer(mask.bits, np.uint8), bitorder="little")
        is_free_text = allowed[len(tokenizer.token_bytes)]
        if is_free_text:
            allowed[tokenizer.silent_tokens] = 1
        return torch.from_numpy(allowed[: tokenizer.vocab_size] == 0)

    def advance(self, token: int) -> None:
        """Returns at once. The next mask is computed while the model runs its step."""
        tokenizer = self._tokenizer
        if self.error or token in tokenizer.stop_tokens or token in tokenizer.silent_tokens:
            return
        try:
            self._connection = self._connection or _fork(self.ready.result().connection)
            self._connection.send(token)
            self._is_waiting = True
        except OSError as error:
            self._mask = Mask(error=f"the grammar's process is lost: {error}")

    def close(self) -> None:
        """End its process, once the engine has finished with it."""
        self._connection = None

    def _next_mask(self) -> Mask:
        if self._connection and self._is_waiting:
            self._mask, self._is_waiting = Mask(error=TOO_SLOW), False
            with suppress(EOFError, OSError):
                if self._connection.poll(SILENCE_S):
                    self._mask = self._connection.recv()
        return self._mask or self.ready.result().first


class GrammarCompiler:
    """Compiles in the background, and remembers recent grammars, refused ones too."""

    def __init__(self, tokenizer: Tokenizer, limits: GrammarLimits = LIMITS) -> None:
        self._tokenizer, self._limits = tokenizer, limits
        self._quick, self._slow = (ThreadPoolExecutor(1, "grammar") for _ in range(2))
        self._new: PriorityQueue[tuple[int, int, GrammarSource, str, Future[_Compiled]]]
        self._new, self._arrivals = PriorityQueue(), count()
        """The shortest goes first, so that a flood of huge grammars hardly delays a usual one."""
        self._cache: OrderedDict[GrammarSource, _Compiled | None] = OrderedDict()
        """None stands for a grammar that was too slow for the first queue."""
        self._cache_lock, self._root_lock = threading.Lock(), threading.Lock()
        self._root: Connection | None = None

    def compile(self, source: GrammarSource, field: str) -> Grammar:
        """Returns at once: wait for the grammar's `ready`. A refusal names `field`."""
        ready: Future[_Compiled] = Future()
        if compiled := self._recall(source):
            _settle(ready, compiled, field)
        else:
            self._new.put((len(source), next(self._arrivals), source, field, ready))
            self._quick.submit(lambda: self._work(*self._new.get()[2:], is_slow=False))
        return Grammar(self._tokenizer, ready)

    def close(self) -> None:
        for queue in (self._quick, self._slow):
            queue.shutdown(cancel_futures=True)
        self._cache.clear()
        self._root = None

    def _work(
        self, source: GrammarSource, field: str, ready: "Future[_Compiled]", is_slow: bool
    ) -> None:
        if ready.cancelled():
            return
        try:
            compiled = self._recall(source)
            if not compiled and (is_slow or source not in self._cache):
                compiled = self._compile(
                    source, self._limits.compile_cpu_s if is_slow else QUICK_CPU_S
                )
                if is_slow and not compiled:
                    compiled = _Compiled(Mask(error=_over(self._limits)))
                self._remember(source, compiled)
            if compiled:
                _settle(ready, compiled, field)
            else:
                self._slow.submit(self._work, source, field, ready, is_slow=True)
        except Exception as error:
            with suppress(InvalidStateError):
                ready.set_exception(error)

    def _compile(self, source: GrammarSource, cpu_s: float) -> _Compiled | None:
        """None if the process was killed, or crashed."""
        with self._root_lock:
            if not self._root or self._root.poll():
                self._root = _start_root(self._tokenizer)
            connection = _fork(self._root)
        with suppress(EOFError, ConnectionError):
            connection.send((source, self._limits._replace(compile_cpu_s=cpu_s)))
            if connection.poll(cpu_s * SILENCE_S):
                first, num_bytes = connection.recv()
                return _Compiled(first) if first.error else _Compiled(first, connection, num_bytes)
        return None

    def _recall(self, source: GrammarSource) -> _Compiled | None:
        with self._cache_lock:
            compiled = self._cache.get(source)
            # Its process says nothing more, so there is only something to read if it has died.
            if compiled and compiled.connection and compiled.connection.poll():
                del self._cache[source]
                return None
            if compiled:
                self._cache.move_to_end(source)
            return compiled

    def _remember(self, source: GrammarSource, compiled: _Compiled | None) -> None:
        with self._cache_lock:
            cache = self._cache
            cache[source] = compiled
            while len(cache) > CACHED_GRAMMARS or (
                sum(each.num_bytes for each in cache.values() if each) > CACHED_BYTES
            ):
                cache.popitem(last=False)


def _settle(ready: "Future[_Compiled]", compiled: _Compiled, field: str) -> None:
    with suppress(InvalidStateError):  # It may have been cancelled.
        if error := compiled.first.error:
            ready.set_exception(RequestError(f"cannot be enforced: {error[:500]}", field))
        else:
            ready.set_result(compiled)


def _over(limits: GrammarLimits) -> str:
    return (
        f"it is nested too deeply, or takes over {limits.compile_cpu_s:g} s or "
        f"{limits.memory_bytes // 2**20} MiB to compile"
    )


def _start_root(tokenizer: Tokenizer) -> Connection:
    ours, theirs = Pipe()
    with theirs:
        command = [sys.executable, "-c", START, *map(str, sys.path)]
        # In its own session, a Ctrl-C does not reach it while the worker still drains.
        root = subprocess.Popen(
            command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, start_new_session=True
        )
    threading.Thread(target=root.wait, name="grammar reaper", daemon=True).start()
    spellings, silent = tokenizer.token_bytes, frozenset(tokenizer.silent_tokens)
    ends = frozenset(token for token in tokenizer.stop_tokens if 0 <= token < len(spellings))
    ours.send(Vocabulary(tokenizer.definition, spellings, silent, ends))
    ours.recv()
    return ours


def _fork(parent: Connection | None) -> Connection:
    """A connection to a new child of the process at the other end of `parent`."""
    assert parent
    ours, theirs = Pipe()
    with theirs:
        send_handle(parent, theirs.fileno(), 0)
    return ours
