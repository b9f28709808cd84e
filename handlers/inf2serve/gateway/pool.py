"""The replicas of one model: keep them running, and replace them one at a time."""

import asyncio
import logging
import time
from collections import Counter
from pathlib import Path
from typing import Any, NoReturn

from inf2serve.errors import SetupError
from inf2serve.gateway.call_queue import CallQueue
from inf2serve.gateway.devices import HostShare
from inf2serve.gateway.options import ModelSource, ServeOptions
from inf2serve.gateway.release import TOKENIZING_PLACES, Release
from inf2serve.gateway.replica import TICK_S, Replica

logger = logging.getLogger(__name__)

GIVE_UP_S = 300
"""TorchServe's default for `maxRetryTimeoutInSec`."""
LONGEST_PAUSE_S = 30


class ReplicaPool:
    def __init__(self, name: str, source: ModelSource, options: ServeOptions, folder: Path) -> None:
        self.name, self.source = name, source
        self.replicas: dict[int, Replica] = {}
        self.releases: dict[int, Release] = {}
        """What each replica runs, or will when it has restarted."""
        self.models: dict[str, dict[str, Any]] = {}
        """The entries of all replicas' model lists. They outlast a restart."""
        self.generating = CallQueue(self.replicas.values(), lambda replica: replica.release.places)
        self.tokenizing = CallQueue(self.replicas.values(), lambda _: TOKENIZING_PLACES)
        self.restarts: Counter[int] = Counter()
        self.gave_up: asyncio.Future[NoReturn] = asyncio.get_running_loop().create_future()
        self._options, self._folder = options, folder
        self._share = HostShare(0)
        self._lists: dict[int, dict[str, dict[str, Any]]] = {}
        self._keepers: dict[int, asyncio.Task[None]] = {}
        self._answered: dict[int, asyncio.Event] = {}
        self._down_since: float | None = None

    @property
    def can_answer(self) -> bool:
        return any(replica.takes_calls for replica in self.replicas.values())

    async def start(self, release: Release, share: HostShare) -> None:
        """Returns when every replica has answered, and raises if one cannot load."""
        self._share = share
        await asyncio.gather(*(self._start(number, release) for number in range(share.replicas)))

    async def roll_out(self, release: Release) -> None:
        """Each replica makes way for its successor, and comes back if that fails to load."""
        working = {number for number, replica in self.replicas.items() if replica.takes_calls}
        for number in sorted(self.releases, key=working.__contains__):
            previous = self.releases[number]
            await self._retire(number)
            try:
                await self._start(number, release)
            except SetupError:
                self._keep(number, previous, is_proven=True)
                raise
            logger.info("[%s/%d] Replaced", self.name, number)

    async def stop(self) -> None:
        await asyncio.gather(*map(self._stop, list(self._keepers)))

    async def _start(self, number: int, release: Release) -> None:
        keeper = self._keep(number, release, is_proven=False)
        answered = asyncio.create_task(self._answered[number].wait())
        try:
            await asyncio.wait([keeper, answered], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answered.cancel()
        if keeper.done():
            keeper.result()

    def _keep(self, number: int, release: Release, is_proven: bool) -> "asyncio.Task[None]":
        self.releases[number], self._answered[number] = release, asyncio.Event()
        self._keepers[number] = asyncio.create_task(self._keep_running(number, release, is_proven))
        return self._keepers[number]

    async def _keep_running(self, number: int, release: Release, is_proven: bool) -> None:
        """Restart the replica whenever it fails, unless its release has never worked here."""
        pause_s, answered = 0, self._answered[number]
        while True:
            answered.clear()
            try:
                await self._run(Replica(number, release, self._options.stall_s, self._update))
            except Exception as error:  # Whatever the cause, the replica must not stay down.
                is_proven |= answered.is_set()
                if not is_proven:
                    raise SetupError(str(error)) from None
                pause_s = 0 if answered.is_set() else min(LONGEST_PAUSE_S, 2 * pause_s or 1)
                logger.error("[%s/%d] %s; restarting it", self.name, number, error)
                self.restarts[number] += 1
                if not answered.is_set():
                    self._consider_giving_up(release, error)
            await asyncio.sleep(pause_s)

    async def _run(self, replica: Replica) -> None:
        env = self._share.environment(replica.release)
        env["INF2SERVE_MODEL_SOURCE"] = self.source.model
        async with replica.launched(self._folder, env):
            self.replicas[replica.number] = replica
            try:
                await replica.watch()
            finally:
                del self.replicas[replica.number]
                self._update()

    def _consider_giving_up(self, release: Release, error: Exception) -> None:
        limit_s = release.config.maxRetryTimeoutInSec
        down_s = time.monotonic() - self._down_since if self._down_since else -1
        if down_s >= (GIVE_UP_S if limit_s is None else limit_s) and not self.gave_up.done():
            message = f"No replica of {self.name} has started for {down_s:.0f} s: {error}"
            self.gave_up.set_exception(SetupError(message))

    async def _retire(self, number: int) -> None:
        deadline = time.monotonic() + self._options.drain_s
        while (replica := self.replicas.get(number)) and time.monotonic() < deadline:
            replica.is_retiring = True
            if not (self.generating.running[replica] or self.tokenizing.running[replica]):
                break
            await asyncio.sleep(TICK_S)
        await self._stop(number)

    async def _stop(self, number: int) -> None:
        keeper = self._keepers[number]
        keeper.cancel()
        await asyncio.wait([keeper])

    def _update(self) -> None:
        """A replica has begun or ceased to answer."""
        for number, replica in self.replicas.items():
            if replica.is_answering:
                self._lists[number] = replica.models
                self._answered[number].set()
        self.models = {id: entry for each in self._lists.values() for id, entry in each.items()}
        self._down_since = None if self.can_answer else self._down_since or time.monotonic()
        for queue in (self.generating, self.tokenizing):
            queue.refuse_other_adapters(self.models)
            queue.advance()
