"""The inference port."""

import asyncio
import fcntl
import socket
import struct
import sys
import time
from collections.abc import AsyncIterator

from aiohttp import HttpVersion11, web

from inf2serve.errors import RequestError
from inf2serve.gateway import pages, refusals
from inf2serve.gateway.call import Call, Caller, request_id
from inf2serve.gateway.core import Gateway
from inf2serve.gateway.guard import BrowserGuard
from inf2serve.gateway.routes import Route, find_route
from inf2serve.protocols.admission import offered_keys

STALLED_READER_S = 60
DELIVERY_POLL_S = 0.02
SIOCOUTQNSD = 0x894B
"""Asks Linux how many of a socket's bytes it has not sent yet."""
STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
"""The second keeps nginx from holding tokens back."""


async def answer(
    gateway: Gateway, guard: BrowserGuard, request: web.BaseRequest
) -> web.StreamResponse:
    if request.method == "OPTIONS" or request.path in ("/health", "/ping", "/metrics"):
        return await pages.guarded(guard, pages.public, gateway, request)
    call = Call(request_id(request.headers.get("X-Request-Id", "")))
    caller = HttpCaller(request, guard, gateway, call.id)
    try:
        await gateway.serve(call, caller)
    finally:
        if not caller.is_delivered:
            caller.reset()
    return caller.response


class HttpCaller(Caller):
    def __init__(
        self, request: web.BaseRequest, guard: BrowserGuard, gateway: Gateway, id: str
    ) -> None:
        self.headers = headers = request.headers
        self.keys = offered_keys(headers.get("Authorization", ""), headers.get("X-Api-Key", ""))
        self.charset = request.charset or "utf-8"
        self.declared_bytes = request.content_length or 0
        self.response = web.StreamResponse(headers={"X-Request-Id": id, **guard.headers(request)})
        self.is_delivered = self._is_complete = False
        self._request, self._guard, self._gateway = request, guard, gateway

    def route(self) -> Route:
        request = self._request
        self._guard.check(request)
        return find_route(request.method, request.path, request.query.get("model_name"))

    async def read(self) -> AsyncIterator[bytes]:
        expects = self.headers.get("Expect", "").lower() == "100-continue"
        if expects and self._is_http_11:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        try:
            async for data in self._request.content.iter_any():
                yield data
        except web.RequestPayloadError:
            raise RequestError("The body's chunks are malformed") from None

    async def send(self, status: int, content_type: str, body: bytes) -> None:
        self.response.set_status(status)
        self.response.content_length = len(body)
        self.response.headers.update(refusals.HEADERS.get(status, {}))
        if not self._request.content.is_eof():
            self.response.force_close()  # What follows may be the body, or the next request.
        await self.write(content_type, b"" if self._request.method == "HEAD" else body)
        await self.end()

    async def write(self, content_type: str, chunk: bytes) -> None:
        transport = self._transport
        if not self.has_begun:
            self.has_begun = True
            # A slow reader must not hold a replica's place, so no write waits for one.
            transport.set_write_buffer_limits(2**30)
            self.response.headers["Content-Type"] = content_type
            if self.response.content_length is None:
                self.response.headers.update(STREAM_HEADERS)
            is_framed = self.response.content_length is not None or self._is_http_11
            if self._gateway.is_draining or not is_framed:
                self.response.force_close()
            await self.response.prepare(self._request)
        await self.response.write(chunk)

    async def end(self) -> None:
        await self.response.write_eof()
        self._is_complete = True

    async def deliver(self) -> bool:
        least, moved = sys.maxsize, 0.0
        while left := self.undelivered_bytes() + self._unsent_by_kernel():
            if left < least:
                least, moved = left, time.monotonic()
            elif time.monotonic() - moved > STALLED_READER_S:
                return False
            await asyncio.sleep(DELIVERY_POLL_S)
        self.is_delivered = self._is_complete
        return True

    def undelivered_bytes(self) -> int:
        return self._transport.get_write_buffer_size()

    def reset(self) -> None:
        """Break the connection, so that no client takes part of a reply for all of it."""
        if (transport := self._request.transport) and not transport.is_closing():
            linger = struct.pack("ii", 1, 0)
            transport.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, linger
            )
            transport.abort()

    @property
    def _is_http_11(self) -> bool:
        return self._request.version == HttpVersion11

    @property
    def _transport(self) -> asyncio.Transport:
        """Raises once the client has left."""
        if not (transport := self._request.transport) or transport.is_closing():
            raise ConnectionResetError
        return transport

    def _unsent_by_kernel(self) -> int:
        """A container's network ends with its first process, and these bytes would with it."""
        if sys.platform != "linux":
            return 0
        descriptor = self._transport.get_extra_info("socket").fileno()
        return struct.unpack("i", fcntl.ioctl(descriptor, SIOCOUTQNSD, bytes(4)))[0]
