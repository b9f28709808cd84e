"""Answer jobs over HTTP, and outlast a server that is busy or restarts."""

import asyncio
import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import aiohttp

from inf2serve.errors import SetupError
from inf2serve.tools.batch.job import BatchResult, Job, error_message, replied, unanswered
from inf2serve.tools.urls import authorization, base_url, model_in_url

BUSY = (429, 503, 529)
"""These never count against a line."""
UNREACHED = (None, 408, 502, 504)
"""No reply, or a proxy's word for that."""
ATTEMPTS = 5
"""A line fails once this many attempts have counted against it."""
FIRST_WAIT_S, LONGEST_WAIT_S = 0.25, 10.0
CONNECT_S = 10.0
NOTICE_EVERY_S = 30.0


class _Attempt(NamedTuple):
    result: BatchResult
    status: int | None
    retry_after_s: float = 0.0

    @property
    def is_unreached(self) -> bool:
        """An error in JSON is the server's own verdict, whatever its status."""
        response = self.result.record["response"]
        return self.status in UNREACHED and not (response and "error" in response["body"])


class RemoteTarget:
    def __init__(
        self, url: str, api_key: str | None, concurrency: int, timeout_s: float, patience_s: float
    ) -> None:
        self._base_url = base_url(url)
        self.name = model_in_url(url)
        self._headers = authorization(api_key) | {"Content-Type": "application/json"}
        self._concurrency, self._timeout_s, self._patience_s = concurrency, timeout_s, patience_s
        self._sent_at: dict[str, float] = {}
        """When each request that is now in flight was sent."""
        self._num_answers = 0
        self._was_reached = False
        self._failing_since: float | None = None
        self._has_hung = False
        """A request has timed out since the last answer, so a long wait is no sign of work."""
        self._next_notice_at = 0.0

    def started(self) -> AbstractContextManager[None]:
        return nullcontext()

    def run(self, jobs: Iterator[Job], record: Callable[[BatchResult], None]) -> None:
        asyncio.run(self._run(jobs, record))

    async def _run(self, jobs: Iterator[Job], record: Callable[[BatchResult], None]) -> None:
        async def work() -> None:
            for job in jobs:
                record(await self._answer(session, job))

        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=self._timeout_s, sock_connect=CONNECT_S),
            headers=self._headers,
        ) as session:
            workers = [asyncio.create_task(work()) for _ in range(self._concurrency)]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()
                await asyncio.gather(*workers, return_exceptions=True)

    async def _answer(self, session: aiohttp.ClientSession, job: Job) -> BatchResult:
        """A job keeps its place while it waits, so a busy server is sent less."""
        faults, wait_s, answers_seen = 0, FIRST_WAIT_S, self._num_answers
        while True:
            result, status, retry_after_s = attempt = await self._send(session, job)
            if attempt.is_unreached:  # That counts against a line only while others get answers.
                faults += self._num_answers > answers_seen
            elif status and status >= 500 and status not in BUSY:
                faults += 1
            elif status not in BUSY:
                self._num_answers += 1
                self._failing_since, self._has_hung = None, False
                return result
            if faults == ATTEMPTS:
                return result
            if status in BUSY or attempt.is_unreached:
                self._check_patience(result)
            answers_seen = self._num_answers
            jittered_s = wait_s * random.uniform(0.5, 1)
            await asyncio.sleep(min(max(retry_after_s, jittered_s), self._patience_s))
            wait_s = min(2 * wait_s, LONGEST_WAIT_S)

    async def _send(self, session: aiohttp.ClientSession, job: Job) -> _Attempt:
        self._sent_at[job.id] = time.monotonic()
        try:
            url = self._url(job.path)
            async with session.post(url, data=job.body, allow_redirects=False) as response:
                self._was_reached = True
                status, reply, headers = response.status, await response.read(), response.headers
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            if isinstance(error, aiohttp.ClientConnectorError) and not self._was_reached:
                raise SetupError(f"Nothing answers at {self._base_url}: {error}") from None
            self._has_hung |= isinstance(error, asyncio.TimeoutError)
            cause = str(error) or f"no complete reply within {self._timeout_s:g} s"
            return _Attempt(unanswered(job, "connection_error", cause), None)
        finally:
            del self._sent_at[job.id]
        if status == 401:
            raise SetupError(
                f"{self._base_url} wants a valid API key, from the variable that --api-key-env "
                f"names. It says: {error_message(reply)!r}"
            )
        result = replied(job, status, reply, headers.get("X-Request-Id", ""))
        retry_after = headers.get("Retry-After", "")
        return _Attempt(result, status, float(retry_after) if retry_after.isdecimal() else 0.0)

    def _url(self, path: str) -> str:
        if path.startswith("v1/"):
            return self._base_url + path.removeprefix("v1")
        return f"{self._base_url.removesuffix('/v1')}/{path}"

    def _check_patience(self, result: BatchResult) -> None:
        """Stop the run once the server has neither answered nor worked for long enough."""
        now = time.monotonic()
        is_working = any(now - sent > 2 * CONNECT_S for sent in self._sent_at.values())
        if self._failing_since is None or (is_working and not self._has_hung):
            self._failing_since = now
        if now - self._failing_since >= self._patience_s:
            raise SetupError(
                f"{self._base_url} has answered nothing for {self._patience_s:g} s. "
                f"Line {result.line} got: {result.failure!r}"
            )
        if now >= self._next_notice_at:
            self._next_notice_at = now + NOTICE_EVERY_S
            print(f"Waiting to try again, after {result.failure!r}", file=sys.stderr)
