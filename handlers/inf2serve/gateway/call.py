"""One request's passage through the gateway, and the client that waits for it."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from uuid import uuid4

from inf2serve.errors import RequestError
from inf2serve.gateway.keys import NOBODY, Tenant
from inf2serve.gateway.peek import Glimpse
from inf2serve.gateway.reports import WorkerReport
from inf2serve.gateway.routes import Route

JSON = "application/json"
CLIENT_LEFT = 499
"""The status that nginx made up for this, and that dashboards know."""
LONGEST_ID = 256


def request_id(given: str) -> str:
    """The client's own, if a header and a log line can hold it."""
    is_fit = 0 < len(given) <= LONGEST_ID and given.isascii() and given.isprintable()
    return given if is_fit else uuid4().hex


@dataclass(eq=False)
class Call:
    id: str
    tenant: Tenant = NOBODY
    route: Route = field(default_factory=Route)
    headers: Mapping[str, str] = field(default_factory=dict)
    """Those that the handler gets."""
    body: bytes = b""
    glimpse: Glimpse = field(default_factory=Glimpse)
    model: str = ""
    adapter: str | None = None

    arrived: float = field(default_factory=time.monotonic)
    queue_s: float | None = None
    sent_s: float = 0
    """Its age when it went to a replica."""
    first_token_s: float | None = None
    replica: int | None = None
    is_running: bool = False
    retries: int = 0
    times_overtaken: int = 0
    status: int = CLIENT_LEFT
    report: "asyncio.Future[WorkerReport] | None" = None

    interruption: RequestError | None = None
    task: "asyncio.Task[object] | None" = field(default_factory=asyncio.current_task)

    @property
    def age_s(self) -> float:
        return time.monotonic() - self.arrived

    def interrupt(self, error: RequestError) -> None:
        """End the call with `error`, whatever it is waiting for."""
        if self.task and not self.interruption:
            self.interruption = error
            self.task.cancel()

    @contextmanager
    def deadline(self, seconds: float, message: str, status: int) -> Iterator[None]:
        error = RequestError(message, status=status)
        timer = asyncio.get_running_loop().call_later(seconds, self.interrupt, error)
        try:
            yield
        finally:
            timer.cancel()


class Caller(ABC):
    """The client's end of a call, over HTTP or gRPC. No method but `deliver` waits for it."""

    keys: list[str]
    headers: Mapping[str, str]
    charset = "utf-8"
    declared_bytes = 0
    """The length of the body, if the client gave it beforehand."""
    has_begun = False
    """Part of the reply has gone out, so that its status cannot change."""

    @abstractmethod
    def route(self) -> Route:
        """Raises `RequestError` for a request that is refused whatever its key."""

    @abstractmethod
    def read(self) -> AsyncIterator[bytes]:
        """The body, as it arrives."""

    @abstractmethod
    async def send(self, status: int, content_type: str, body: bytes) -> None:
        """A whole reply."""

    @abstractmethod
    async def write(self, content_type: str, chunk: bytes) -> None:
        """The next part of a stream."""

    @abstractmethod
    async def end(self) -> None:
        """The stream is complete. Without this, its connection is reset."""

    @abstractmethod
    async def deliver(self) -> bool:
        """Wait until the client has been sent everything, and return whether it took it."""

    def undelivered_bytes(self) -> int:
        return 0

    def restart(self) -> None:  # noqa: B027
        """Drop what was written but has not gone out, as another replica will answer."""
