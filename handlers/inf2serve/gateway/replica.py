"""One TorchServe with one worker: start it, talk to it, and notice when it is dead or wedged."""

import asyncio
import json
import logging
import re
import secrets
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, NoReturn

import aiohttp
import psutil

from inf2serve.errors import CANNOT_START, SetupError
from inf2serve.gateway.affinity import RecentPrompts
from inf2serve.gateway.release import Release
from inf2serve.gateway.reports import ReportPipe
from inf2serve.gateway.sockets import BROKEN, PrivateSocket, listener_properties
from inf2serve.protocols.names import TICKET_HEADER
from inf2serve.torchserve import launcher, properties

logger = logging.getLogger(__name__)

TICK_S = 0.1
PROBE_S = 2.0
QUERY_TIMEOUT_S = 5.0
UNHEALTHY_SHARE = 0.1
"""A replica gets no calls once it has been silent for this share of the time that restarts it."""

# Said at every start, by TorchServe's script and the JVM. The last comes long before it is true.
GREETINGS = re.compile(
    r"Warning: TorchServe is using non-default|WARNING: sun\.reflect|\S+ not available or failed"
    r"|Model server started"
)


class Replica:
    """It lives as long as its processes. One that takes its place has the same `number`."""

    def __init__(
        self, number: int, release: Release, stall_s: float, on_change: Callable[[], None]
    ) -> None:
        self.number, self.release = number, release
        self.models: dict[str, dict[str, Any]] = {}
        """The entries of its model list, by id: the model and its adapters."""
        self.prompts = RecentPrompts(release.slots)
        self.last_chosen = 0.0
        self.is_answering = self.is_retiring = False
        self._stall_s, self._on_change = stall_s, on_change
        self._silent_s = 0.0
        self._key = secrets.token_hex(16)
        self._is_muted = False

    def __str__(self) -> str:
        return f"{self.release.name}/{self.number}"

    @property
    def takes_calls(self) -> bool:
        return self.is_answering and not self.is_retiring

    @asynccontextmanager
    async def launched(self, folder: Path, env: Mapping[str, str]) -> AsyncIterator[None]:
        """When the block ends, its processes are gone and their devices are free."""
        stem = folder / secrets.token_hex(4)
        async with AsyncExitStack() as stack:
            self.reports = ReportPipe(stem.with_suffix(".r"))
            stack.callback(self.reports.close)
            self._inference = PrivateSocket(stem.with_suffix(".i"))
            stack.push_async_callback(self._inference.close)
            self._metrics = PrivateSocket(stem.with_suffix(".m"))
            stack.push_async_callback(self._metrics.close)
            settings = properties.for_replica(listener_properties(self._inference, self._metrics))
            private = {"INF2SERVE_API_KEY": self._key, "INF2SERVE_REPORTS": str(self.reports.path)}
            archives = {self.release.name: self.release.folder}
            process = ExitStack()
            self._server = process.enter_context(
                launcher.launch(archives, settings, self._show, {**env, **private})
            )
            stack.push_async_callback(_close_in_thread, process)
            stack.callback(self._set_answering, False)
            yield

    async def watch(self) -> NoReturn:
        """Wait for the load and then follow the replica's health. Raises when it has failed."""
        worker = await self._wait_for_worker()
        probing = asyncio.create_task(self._keep_probing())
        try:
            while not self._server.has_ended and _is_alive(worker):
                if probing.done():
                    probing.result()
                if self._silent_s > self._stall_s:
                    raise SetupError(f"It has not answered for {self._stall_s:g} s")
                if self._silent_s > self._stall_s * UNHEALTHY_SHARE:
                    self._set_answering(False)
                await asyncio.sleep(TICK_S)
                self._silent_s += TICK_S  # Not by the clock: a pause of this process is no fault.
        finally:
            probing.cancel()
        raise SetupError(
            "TorchServe has ended" if self._server.has_ended else "Its worker has ended"
        )

    async def post(
        self, path: str, ticket: str, headers: Mapping[str, str], body: bytes
    ) -> aiohttp.ClientResponse:
        """Returns once the reply's headers arrive.

        `path` travels in the `url_path` header, which /invoke passes to the handler unchanged.
        """
        own = {"url_path": path, TICKET_HEADER: ticket, "Authorization": f"Bearer {self._key}"}
        url = f"/models/{self.release.name}/invoke"
        return await self._inference.session.post(url, data=body, headers={**headers, **own})

    async def probe(self) -> None:
        """Ask the worker for its models. Generating would evict a cached prefix every time."""
        ticket, expected = self.reports.expect()
        try:
            async with await self.post("v1/models", ticket, {}, b"") as response:
                entries = json.loads(await response.read())["data"]
            models = {entry["id"]: entry for entry in entries}
        except (*BROKEN, ValueError, LookupError, TypeError):
            self._set_answering(False)
            return
        finally:
            report = self.reports.collect(expected)
        self.models, self._silent_s = models, report.step_age_s if report else 0
        self._set_answering(self._silent_s <= self._stall_s * UNHEALTHY_SHARE)

    async def describe(self) -> dict[str, Any]:
        """The management API's account of the model, or nothing while it has none."""
        page = await self._inference.get(f"/models/{self.release.name}", QUERY_TIMEOUT_S)
        return json.loads(page)[0] if page else {}

    async def read_metrics(self) -> str:
        return await self._metrics.get("/metrics", PROBE_S) or ""

    async def _wait_for_worker(self) -> psutil.Process:
        """Raises at the first failed load, which TorchServe would retry for minutes."""
        while not self._server.has_failed:
            for worker in (await self.describe()).get("workers", []):
                if worker["status"] == "READY" and psutil.pid_exists(worker["pid"]):
                    return psutil.Process(worker["pid"])
            await asyncio.sleep(2 * TICK_S)
        raise SetupError(await asyncio.to_thread(self._server.find_cause))

    async def _keep_probing(self) -> NoReturn:
        while True:
            await self.probe()
            await asyncio.sleep(min(PROBE_S, self._stall_s * UNHEALTHY_SHARE / 4))

    def _set_answering(self, is_answering: bool) -> None:
        if is_answering != self.is_answering:
            self.is_answering = is_answering
            self._on_change()

    def _show(self, line: str) -> None:
        """TorchServe's output, but not the traceback of a load that names its failure."""
        self._is_muted |= CANNOT_START in line
        if not self._is_muted and not GREETINGS.match(line):
            logger.info("[%s] %s", self, line)


async def _close_in_thread(process: ExitStack) -> None:
    """Waits for the end even if it is cancelled, since a successor needs the same devices."""
    closing = asyncio.create_task(asyncio.to_thread(process.close))
    try:
        await asyncio.shield(closing)
    finally:
        await closing


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
