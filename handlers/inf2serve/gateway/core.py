"""The life of a call, the same over HTTP and gRPC: checks, the queue, the reply and its record."""

import asyncio
import json
import logging
import time
import traceback
from contextlib import ExitStack

from inf2serve.config import ModelConfig
from inf2serve.errors import RequestError
from inf2serve.gateway.call import CLIENT_LEFT, JSON, Call, Caller
from inf2serve.gateway.catalog import Catalog
from inf2serve.gateway.keys import Keys
from inf2serve.gateway.ledger import Ledger
from inf2serve.gateway.peek import peek
from inf2serve.gateway.pool import ReplicaPool
from inf2serve.gateway.refusals import error_body
from inf2serve.gateway.relay import relay
from inf2serve.gateway.room import CALL_BYTES, WaitingRoom, queue_full
from inf2serve.gateway.routes import MODEL_LIST, TOKENIZING
from inf2serve.protocols.admission import check_body_size

logger = logging.getLogger(__name__)

UPLOAD_S = 60
QUIET_S = 1.0
FORWARDED = ("content-type", "accept", "anthropic-version")
"""No other header passes: a client cannot name a scope, and TorchServe resends each every step."""
FORM_PARTS = 16


class Gateway:
    def __init__(self, catalog: Catalog, keys: Keys, queue_bytes: int) -> None:
        self.catalog, self.keys = catalog, keys
        self.room = WaitingRoom(queue_bytes)
        self.calls: set[Call] = set()
        self.ledger = Ledger(catalog.pools, self.calls, self.room)
        self.is_draining = False
        self._last_arrival = 0.0

    @property
    def is_healthy(self) -> bool:
        return not self.is_draining and all(pool.can_answer for pool in self.catalog.pools.values())

    async def serve(self, call: Call, caller: Caller) -> None:
        """Returns when the last byte is delivered. Cancel it if the client leaves."""
        self.calls.add(call)
        try:
            await self._answer_or_refuse(call, caller)
            self.room.charge(call, caller.undelivered_bytes())
            status, call.status = call.status, CLIENT_LEFT
            if await caller.deliver() or status != 200:
                call.status = status
        except ConnectionError:
            call.status = CLIENT_LEFT
        finally:
            call.task = None
            self.calls.remove(call)
            self.room.leave(call)
            self.ledger.record(call)

    async def drain(self) -> None:
        """Fail the health check, and serve on until no call is open or has lately arrived."""
        self.is_draining, self._last_arrival = True, time.monotonic()
        while self.calls or time.monotonic() - self._last_arrival < QUIET_S:
            await asyncio.sleep(QUIET_S / 20)

    async def _answer_or_refuse(self, call: Call, caller: Caller) -> None:
        try:
            await self._answer(call, caller)
            return
        except asyncio.CancelledError:
            if not call.interruption:
                raise
            error = call.interruption
        except RequestError as refusal:
            error = refusal.with_traceback(None)
        except ConnectionError:
            raise
        except Exception as fault:  # Its message could quote a prompt.
            frames = "".join(traceback.format_tb(fault.__traceback__))
            logger.error("A request failed with %s\n%s", type(fault).__name__, frames)
            error = RequestError("The gateway failed; see its log", status=500)
        call.status = error.status
        if not caller.has_begun:
            await caller.send(error.status, JSON, error_body(error, call.route.path))

    async def _answer(self, call: Call, caller: Caller) -> None:
        call.route = route = caller.route()
        call.tenant = self.keys.require(caller.keys)
        self._last_arrival = call.arrived
        pool = self.catalog.named_by_url(route)
        if listing := MODEL_LIST.fullmatch(route.path):
            models = self.catalog.list_models(pool, listing["id"])
            call.status = 200
            await caller.send(200, JSON, json.dumps(models).encode())
            return
        if pool or len(self.catalog.pools) == 1:
            call.model = pool.name if pool else next(iter(self.catalog.pools))
        await self._read(call, caller)
        pool = pool or self.catalog.named_by_body(route, call.glimpse.model)
        call.model = pool.name
        wanted = call.glimpse.adapter_id or call.glimpse.model
        if wanted in pool.models and wanted != pool.name:
            call.adapter = wanted
        await _queue_and_relay(call, caller, pool)

    async def _read(self, call: Call, caller: Caller) -> None:
        """The body's size and the room for it are checked before each part of it is asked for."""
        headers, reserved = caller.headers, caller.declared_bytes
        check_body_size(reserved)
        header_bytes = sum(len(name) + len(value) for name, value in headers.items())
        self.room.reserve(call, CALL_BYTES + 2 * header_bytes + reserved)
        body = bytearray()
        with call.deadline(UPLOAD_S, f"The body took over {UPLOAD_S} s to arrive", 408):
            async for data in caller.read():
                if (size := len(body) + len(data)) > reserved:
                    check_body_size(size)
                    self.room.reserve(call, size - reserved)
                    reserved = size
                body += data
        call.glimpse = peek(bytes(body), caller.charset)
        self.room.charge(call, len(call.glimpse.prompt))
        offered = {name: headers.get(name, "") for name in FORWARDED}
        call.headers = {name: value for name, value in offered.items() if value and value.isascii()}
        call.body = _limit_form(bytes(body), offered["content-type"].lower())


def _limit_form(body: bytes, content_type: str) -> bytes:
    """TorchServe takes a form apart, and spends seconds on one with very many fields."""
    if content_type.startswith("application/x-www-form-urlencoded"):
        return b""  # The handler refuses it whatever it holds.
    if "multipart/" in content_type and body.lower().count(b"content-disposition") > FORM_PARTS:
        raise RequestError(f"The form has over {FORM_PARTS} parts; send the prompt as the body")
    return body


async def _queue_and_relay(call: Call, caller: Caller, pool: ReplicaPool) -> None:
    """This is where the model's `jobQueueSize` and `clientTimeoutInMills` take effect."""
    is_tokenizing = call.route.path in TOKENIZING
    if is_tokenizing:
        call.glimpse = call.glimpse._replace(prompt=b"")  # It will not be cached.
    queue = pool.tokenizing if is_tokenizing else pool.generating
    config = pool.releases[0].config if pool.releases else ModelConfig()
    most_waiting = (config.jobQueueSize or 0) * len(pool.releases)
    if most_waiting and queue.waiting(call.tenant.name) >= most_waiting:
        raise queue_full()
    with ExitStack() as stack:
        if limit_ms := config.clientTimeoutInMills:
            message = f"The request took over the model's limit of {limit_ms} ms"
            stack.enter_context(call.deadline(limit_ms / 1000, message, 504))
        await relay(call, caller, queue)
