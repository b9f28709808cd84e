"""What the gateway answers by itself: health, metrics, and TorchServe's read-only management."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from inf2serve.errors import RequestError
from inf2serve.gateway.call import JSON
from inf2serve.gateway.core import Gateway
from inf2serve.gateway.guard import BrowserGuard
from inf2serve.gateway.keys import NOBODY
from inf2serve.gateway.metrics import CONTENT_TYPE
from inf2serve.gateway.pool import ReplicaPool
from inf2serve.gateway.refusals import error_body
from inf2serve.gateway.routes import Route
from inf2serve.protocols.admission import offered_keys

Page = Callable[[Gateway, web.BaseRequest], Awaitable[web.Response]]

MODELS = re.compile(r"/models(?:/(?P<model>[^/]+)(?:/(?:all|(?P<version>[^/]+)))?)?/?")


async def guarded(
    guard: BrowserGuard, page: Page, gateway: Gateway, request: web.BaseRequest
) -> web.Response:
    try:
        guard.check(request)
        response = await page(gateway, request)
    except RequestError as error:
        response = web.Response(status=error.status, body=error_body(error), content_type=JSON)
    response.headers.update(guard.headers(request))
    return response


async def health(gateway: Gateway, request: web.BaseRequest) -> web.Response:
    """On any path and by any method, as load balancers differ."""
    if gateway.is_healthy:
        return web.json_response({"status": "Healthy"})
    return web.json_response({"status": "Unhealthy"}, status=503)


async def public(gateway: Gateway, request: web.BaseRequest) -> web.Response:
    """What needs no key on the inference port. There a tenant sees no usage but its own."""
    if request.path == "/metrics":
        headers = request.headers
        keys = offered_keys(headers.get("Authorization", ""), headers.get("X-Api-Key", ""))
        name = (gateway.keys.find(keys) or NOBODY).name
        return await _metrics(gateway, lambda key: key in ("", name))
    if request.method == "OPTIONS" and request.path not in ("/health", "/ping"):
        return web.Response(status=204)
    return await health(gateway, request)


async def metrics(gateway: Gateway, request: web.BaseRequest) -> web.Response:
    if request.path.rstrip("/") != "/metrics":
        raise RequestError("This port has only /metrics", status=404)
    return await _metrics(gateway, lambda _: True)


async def management(gateway: Gateway, request: web.BaseRequest) -> web.Response:
    """No request is passed on, so none can stall, scale or unload a model."""
    if request.method not in ("GET", "HEAD"):
        raise RequestError("Management is read-only; use --replicas, or SIGHUP", status=405)
    if not (found := MODELS.fullmatch(request.path)):
        raise RequestError("This port has only /models and /models/NAME", status=404)
    if request.query.get("customized", "false").lower() != "false":
        raise RequestError("TorchServe would stall the model to answer this", "customized")
    if pool := gateway.catalog.named_by_url(Route(**found.groupdict())):
        return web.json_response([await _describe(pool)])
    return web.json_response(_list(list(gateway.catalog.pools.values()), request))


async def _metrics(gateway: Gateway, shows_key: Callable[[str], bool]) -> web.Response:
    page = await gateway.ledger.metrics.render(shows_key)
    return web.Response(body=page, headers={"Content-Type": CONTENT_TYPE})


def _list(pools: list[ReplicaPool], request: web.BaseRequest) -> dict[str, Any]:
    numbers = [request.query.get("next_page_token", "0"), request.query.get("limit", "100")]
    if not all(re.fullmatch("[0-9]{1,9}", number) for number in numbers):
        raise RequestError("limit and next_page_token must be numbers")
    first, end = int(numbers[0]), sum(map(int, numbers))
    models = [{"modelName": pool.name, "modelUrl": pool.source.model} for pool in pools[first:end]]
    return {"models": models, **({"nextPageToken": str(end)} if end < len(pools) else {})}


async def _describe(pool: ReplicaPool) -> dict[str, Any]:
    """As TorchServe would describe one model with a worker for each replica."""
    replicas = [replica for _, replica in sorted(pool.replicas.items())]
    accounts = await asyncio.gather(*(replica.describe() for replica in replicas))
    workers = []
    for replica, account in zip(replicas, accounts, strict=True):
        for worker in account.get("workers", []):
            status = "READY" if replica.takes_calls else "UNLOADING"
            workers.append(worker | {"id": str(replica.number), "status": status})
    return next(filter(None, accounts), {}) | {
        "modelName": pool.name,
        "modelUrl": pool.source.model,
        "minWorkers": len(pool.releases),
        "maxWorkers": len(pool.releases),
        "workers": workers,
        "jobQueueStatus": {"pendingRequests": pool.generating.waiting()},
    }
