"""Which model a request means."""

from collections.abc import Mapping
from typing import Any

from inf2serve.errors import RequestError
from inf2serve.gateway.pool import ReplicaPool
from inf2serve.gateway.routes import Route
from inf2serve.protocols.names import is_unnamed


class Catalog:
    """The models of the command line, and whatever else their replicas list, such as adapters."""

    def __init__(self, pools: Mapping[str, ReplicaPool]) -> None:
        self.pools = pools

    def named_by_url(self, route: Route) -> ReplicaPool | None:
        if route.model is None:
            return None
        if route.model not in self.pools:
            raise self._unknown()
        pool = self.pools[route.model]
        versions = {release.version for release in pool.releases.values()}
        if route.version and versions and route.version not in versions:
            raise RequestError(
                f"{pool.name} has no such version; its routes are under "
                f"/predictions/{pool.name}/{max(versions)}/",
                status=404,
            )
        return pool

    def named_by_body(self, route: Route, model: str | None) -> ReplicaPool:
        """With one model a body need not name it, and on /invocations may name anything."""
        if model and model in self.pools:
            return self.pools[model]
        pools = list(self.pools.values())
        if len(pools) == 1 and (not route.path or is_unnamed(model or "")):
            return pools[0]
        if not model:
            raise RequestError(f"Send valid JSON that names one of {self._known()}", "model")
        owners = [pool for pool in pools if model in pool.models or model == pool.source.model]
        if len(owners) > 1:
            raise RequestError(
                f"{' and '.join(pool.name for pool in owners)} each go by this name; "
                "choose with the URL, /predictions/NAME",
                "model",
            )
        if not owners:
            _require_lists(pools)
            raise self._unknown()
        return owners[0]

    def list_models(self, named: ReplicaPool | None, id: str | None) -> dict[str, Any]:
        """OpenAI's model list, or one entry of it."""
        pools = [named] if named else list(self.pools.values())
        _require_lists(pools)
        entries = {id: entry for pool in pools for id, entry in pool.models.items()}
        if id is None:
            return {"object": "list", "data": list(entries.values()), "has_more": False}
        if id not in entries:
            raise self._unknown()
        return entries[id]

    def _known(self) -> str:
        names = (name for pool in self.pools.values() for name in [pool.name, *pool.models])
        return ", ".join(dict.fromkeys(names))

    def _unknown(self) -> RequestError:
        return RequestError(
            f"There is no such model; this server has {self._known()}", "model", 404
        )


def _require_lists(pools: list[ReplicaPool]) -> None:
    """Until a model has loaded, nobody knows its adapters."""
    for pool in pools:
        if not pool.models:
            raise RequestError(f"{pool.name} is still loading", status=503)
