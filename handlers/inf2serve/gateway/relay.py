"""Send a call to a replica, and bring its reply back with the status that it deserves."""

import asyncio
import re
from functools import partial
from urllib.parse import quote

import aiohttp

from inf2serve.errors import RequestError
from inf2serve.gateway import old_handler
from inf2serve.gateway.call import JSON, Call, Caller
from inf2serve.gateway.call_queue import CallQueue
from inf2serve.gateway.replica import Replica
from inf2serve.gateway.reports import WorkerReport
from inf2serve.gateway.sockets import BROKEN
from inf2serve.protocols.names import EAGER_HEADER, SCOPE_HEADER

RETRIES = 1
"""A request that kills its worker must not go on to kill them all."""
FRONT_END_ERROR = re.compile(rb'\{\s*"code":')
"""How TorchServe's own errors begin, and none of the handler's."""


class _Unanswered(Exception):
    """The connection broke, or TorchServe answered in the worker's place."""


async def relay(call: Call, caller: Caller, queue: CallQueue) -> None:
    while True:
        replica = await queue.enter(call)
        try:
            return await _attempt(call, caller, queue, replica)
        except (_Unanswered, *BROKEN):
            if call.report:
                replica.reports.collect(call.report)
        if caller.has_begun or call.retries == RETRIES:
            raise RequestError("The replica failed before it had answered", status=502)
        await replica.probe()  # If it is dead, the queue learns so before it places the call again.
        if replica.is_answering and "multipart/" in call.headers.get("content-type", "").lower():
            raise RequestError("TorchServe cannot read this form; send the prompt as the body")
        call.retries += 1
        caller.restart()


async def _attempt(call: Call, caller: Caller, queue: CallQueue, replica: Replica) -> None:
    posting = asyncio.create_task(_post(call, replica))
    try:
        response = await asyncio.shield(posting)
        if response.status == 200 and replica.release.predates_gateway:
            call.first_token_s = call.age_s  # That handler sends its head with the first token.
        if response.content_type == JSON or response.status != 200:
            await _relay_whole(call, caller, replica, response)
        else:
            await _relay_stream(call, caller, replica, response)
    finally:
        # TorchServe notices a closed connection only once the reply has begun. A call that its
        # client leaves sooner keeps its place until then, or such calls would pile up in there.
        posting.add_done_callback(partial(_hang_up, call, queue, replica))


async def _post(call: Call, replica: Replica) -> aiohttp.ClientResponse:
    ticket, call.report, call.sent_s, call.first_token_s = "", None, call.age_s, None
    if replica.release.predates_gateway:
        old_handler.check_route(call.route)
    else:
        ticket, call.report = replica.reports.expect()
    headers = {**call.headers, SCOPE_HEADER: call.tenant.scope, EAGER_HEADER: "1"}
    return await replica.post(quote(call.route.path, errors="replace"), ticket, headers, call.body)


def _hang_up(
    call: Call, queue: CallQueue, replica: Replica, posting: "asyncio.Task[aiohttp.ClientResponse]"
) -> None:
    if not posting.cancelled() and not posting.exception():
        posting.result().close()
    queue.leave(call, replica)


async def _relay_whole(
    call: Call, caller: Caller, replica: Replica, response: aiohttp.ClientResponse
) -> None:
    """The handler's 200 comes too early to be trusted, so the client gets nothing until the end."""
    status, body = response.status, await response.read()
    report = _collect_report(call, replica, body)
    if status >= 500 and FRONT_END_ERROR.match(body):
        raise _Unanswered
    if status == 200 and report.status != 200:
        status, body = report.status, report.error.encode()
    await caller.send(status, response.headers.get("Content-Type", JSON), body)
    call.status = status


async def _relay_stream(
    call: Call, caller: Caller, replica: Replica, response: aiohttp.ClientResponse
) -> None:
    """Chunk for chunk, since the clients of TorchServe's examples parse each one as JSON."""
    content_type, chunk, last = response.headers.get("Content-Type", ""), b"", b""
    async for data, is_whole in response.content.iter_chunks():
        chunk += data
        if is_whole and chunk:
            call.first_token_s = call.first_token_s or call.age_s
            await caller.write(content_type, chunk)
            chunk, last = b"", chunk
    report = _collect_report(call, replica, last)
    if report.status == 200:
        await caller.write(content_type, chunk)
        await caller.end()
    elif not caller.has_begun:
        await caller.send(report.status, JSON, report.error.encode())
    call.status = report.status


def _collect_report(call: Call, replica: Replica, ending: bytes) -> WorkerReport:
    if call.report is None:
        return old_handler.infer_report(ending)
    return replica.reports.collect(call.report) or WorkerReport()
