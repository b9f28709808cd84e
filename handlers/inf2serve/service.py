"""Messages in, chunks out: the whole server, less its transport."""

import hmac
import logging
import threading
import time
import traceback
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any, NamedTuple

from inf2serve.engine.choice import Choice
from inf2serve.engine.request import Event, Request
from inf2serve.engine.scheduler import Scheduler
from inf2serve.engine.thread import EngineThread
from inf2serve.errors import RequestError, SetupError
from inf2serve.exchange import CHUNK_BYTES, Chunk, Exchange, Summary
from inf2serve.protocols.admission import offered_keys, wrong_key
from inf2serve.protocols.message import Message
from inf2serve.protocols.model import Model
from inf2serve.protocols.parsers import Parsers
from inf2serve.protocols.reply import Reply
from inf2serve.protocols.routing import parse
from inf2serve.runners.base import Runner

logger = logging.getLogger(__name__)

WRITING_S = 0.004
"""The time that all large replies share for writing in one round."""
GRAMMAR_WAIT_S = 2.0
"""How long requests that wait for grammars may keep all others out."""
ERROR_CHARACTERS = 2000
"""An error may quote its body, and goes out in one piece."""
ABANDONED_S = 1.0
"""When the last client leaves, the calls just stop. Its slot is released at the next one."""


class Load(NamedTuple):
    slots: int
    busy_slots: int
    open_requests: int


class Service:
    """One thread calls it. That thread makes text and bytes while the engine runs its next step."""

    def __init__(self, model: Model, runner: Runner, step_limit_s: float) -> None:
        self.api_key = ""
        self.on_close: list[Callable[[Summary], None]] = []
        self.exchanges: dict[str, Exchange] = {}
        self._model, self.runner = model, runner
        self._listeners: dict[Request, tuple[Exchange, Choice]] = {}
        self._news = threading.Event()
        self._parsers = Parsers(self._parse)
        self._scheduler = Scheduler(runner)
        self._engine = EngineThread(self._scheduler, self._news.set, step_limit_s)
        self._advanced = time.monotonic()

    @property
    def step_age_s(self) -> float:
        """How long the engine has been in its current step."""
        return self._engine.step_age_s

    def warm_up(self) -> None:
        """Generate with the default settings, so that a service that has started can answer."""
        self.open("", Message(b'{"prompt": "a", "max_tokens": 2}'))
        while not self.exchanges[""].is_finished:
            self.advance(1.0)
        if error := self.exchanges.pop("").error:
            raise SetupError(f"A first request with the default settings failed: {error}")

    def load(self) -> Load:
        """Any thread may ask."""
        slots = self._model.abilities.num_slots
        if time.monotonic() - self._advanced > ABANDONED_S:
            return Load(slots, 0, 0)
        return Load(slots, self._scheduler.num_busy_slots, len(self.exchanges))

    def stop(self) -> None:
        self._engine.stop()
        self._parsers.stop()
        self._model.grammars.close()

    def open(self, request_id: str, message: Message) -> None:
        parsing = self._parsers.submit(message)
        self.exchanges[request_id] = Exchange(message, parsing)
        parsing.add_done_callback(lambda _: self._news.set())

    def close(self, request_id: str) -> None:
        exchange = self.exchanges.pop(request_id)
        self._cancel(exchange)
        summary = exchange.summarize()
        for listener in self.on_close:
            listener(summary)

    def keep_only(self, request_ids: Collection[str]) -> None:
        for request_id in [
            request_id for request_id in self.exchanges if request_id not in request_ids
        ]:
            self.close(request_id)

    def shed_grammar_waiters(self, places: int) -> None:
        """If slow grammars hold all the places that the transport has, turn away the newest."""
        waiting = [each for each in self.exchanges.values() if each.awaited and each.reply]
        if len(waiting) >= max(places, 2):
            waited = [time.monotonic() - each.arrived for each in waiting]
            if waited[0] > GRAMMAR_WAIT_S and waited[-1] > GRAMMAR_WAIT_S / 8:
                error = RequestError("Too many grammars are being compiled; try again", status=503)
                self._fail(waiting[-1], error)
                self._news.set()

    def advance(self, timeout_s: float) -> None:
        """Return once there is something to read, or at the timeout. Raises `DeviceLost`."""
        if any(each.is_behind or each.is_finished for each in self.exchanges.values()):
            # A running engine gets the interpreter lock for as long as the writing had it.
            timeout_s = min(timeout_s, WRITING_S if self._listeners else 0)
        self._advanced = time.monotonic()
        deadline = self._advanced + timeout_s
        self._engine.keep_alive()
        while self.exchanges:
            is_late = not self._news.wait(deadline - time.monotonic())
            self._news.clear()
            for exchange in self.exchanges.values():
                if exchange.awaited and exchange.awaited.done():
                    self._guard(exchange, self._proceed, exchange, exchange.awaited)
            is_heard = self._apply(self._engine.collect())
            if is_heard or is_late or any(each.is_finished for each in self.exchanges.values()):
                return

    def read(self) -> dict[str, Chunk]:
        """The next chunk, which may be empty, of each exchange whose reply may begin.

        Small chunks go first, and large ones wait their turn once a round is full. An exchange
        closes with its last.
        """
        self._write()
        chunks, room = {}, CHUNK_BYTES
        for request_id, exchange in sorted(
            self.exchanges.items(), key=lambda item: item[1].num_unread
        ):
            if room > 0 and (chunk := exchange.read()):
                chunks[request_id] = chunk
                room -= len(chunk.body)
                if chunk.is_last:
                    self.close(request_id)
        return chunks

    def _write(self) -> None:
        """Every reply that keeps up is written. Those that are behind share the time, in turn."""
        behind = [exchange for exchange in self.exchanges.values() if exchange.is_behind]
        for exchange in self.exchanges.values():
            if not exchange.is_behind:
                self._guard(exchange, exchange.write, WRITING_S)
        deadline = time.monotonic() + WRITING_S
        for exchange in sorted(behind, key=lambda exchange: exchange.written_at):
            self._guard(exchange, exchange.write, deadline - time.monotonic())
            if time.monotonic() > deadline:
                break

    def _parse(self, message: Message) -> Reply:
        headers, wanted = message.headers, self.api_key.encode()
        offered = offered_keys(headers.get("authorization", ""), headers.get("x-api-key", ""))
        if wanted and not any(hmac.compare_digest(key.encode(), wanted) for key in offered):
            raise wrong_key()
        return parse(message, self._model)

    def _proceed(self, exchange: Exchange, done: Future[Any]) -> None:
        """Called when parsing ends, and again when the grammar, if any, has compiled.

        The last call submits the requests to the engine.
        """
        exchange.awaited, result = None, done.result()
        if not exchange.reply:
            exchange.reply, exchange.awaited = result, result.compiling
        if exchange.awaited:
            exchange.awaited.add_done_callback(lambda _: self._news.set())
            return
        assert exchange.reply
        for choice in exchange.reply.choices:
            self._listeners[choice.request] = exchange, choice
            self._engine.submit(choice.request)

    def _apply(self, events: list[Event]) -> bool:
        now = time.monotonic()
        for event in events:
            if event.request not in self._listeners:
                continue
            exchange, choice = self._listeners[event.request]
            if event.finish == "error":
                self._fail(exchange, _engine_error(event))
                continue
            exchange.hear(event, now)
            self._guard(exchange, choice.add, event)
            if choice.finish:
                self._forget(choice.request)
        return bool(events)

    def _guard(self, exchange: Exchange, work: Callable[..., None], *arguments: Any) -> None:
        """Do some of one exchange's work. An exception in it fails that exchange alone."""
        try:
            work(*arguments)
        except RequestError as error:
            self._fail(exchange, error)
        except Exception as error:
            self._fail(exchange, _internal(error))

    def _fail(self, exchange: Exchange, error: RequestError) -> None:
        error.args = (str(error)[:ERROR_CHARACTERS],)
        # Its traceback would keep the parsed body alive until the next full collection.
        exchange.error = error.with_traceback(None)
        self._cancel(exchange)

    def _cancel(self, exchange: Exchange) -> None:
        if exchange.awaited and not exchange.awaited.cancel() and not exchange.reply:
            exchange.awaited.add_done_callback(_cancel_grammar)  # A parser has it already.
        for choice in exchange.reply.choices if exchange.reply else []:
            self._forget(choice.request)

    def _forget(self, request: Request) -> None:
        if self._listeners.pop(request, None):
            self._engine.cancel(request)


def _cancel_grammar(parsing: Future[Reply]) -> None:
    if not parsing.exception() and (compiling := parsing.result().compiling):
        compiling.cancel()


def _engine_error(event: Event) -> RequestError:
    """A grammar can prove too costly only once it is in use, and that is its request's fault."""
    if (grammar := event.request.grammar) and grammar.error == event.error:
        return RequestError(f"The grammar cannot be enforced: {event.error}")
    return RequestError(event.error, status=500)


def _internal(error: Exception) -> RequestError:
    """Log where a fault happened, but not its message, which could quote a prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request failed with %s\n%s", type(error).__name__, frames)
    return RequestError(f"The server failed ({type(error).__name__}); see its log", status=500)
