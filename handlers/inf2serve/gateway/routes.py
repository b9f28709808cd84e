"""What a URL asks for."""

import re
from typing import NamedTuple

from inf2serve.errors import RequestError
from inf2serve.protocols.names import TGI_ROOT

TOKENIZING = {
    "tokenize",
    "detokenize",
    "chat_tokenize",
    "info",
    "v1/messages/count_tokens",
    "v1/responses/input_tokens",
}
"""These take no slot, and so need not wait for one."""
AT_ROOT = TOKENIZING | {
    "v1/chat/completions",
    "v1/completions",
    "v1/responses",
    "v1/messages",
    TGI_ROOT,
    "generate",
    "generate_stream",
}
MODEL_LIST = re.compile(r"v1/models(?:/(?P<id>.+))?")
UNVERSIONED = re.compile(r"predictions/(?P<model>[^/]+)/(?P<path>.+)")
"""TorchServe itself would take the start of this path for a version."""
TORCHSERVE = [
    re.compile(r"predictions/(?P<model>[^/]+)(?:/(?P<version>[^/]+)(?:/(?P<path>.+))?)?"),
    re.compile(r"models/(?P<model>[^/]+)/invoke"),
    re.compile(r"v1/models/(?P<model>[^/]+):predict"),
    re.compile(r"v2/models/(?P<model>[^/]+)/infer"),
]


class Route(NamedTuple):
    path: str = ""
    """What the handler is told. If it is empty, the body chooses the wire format."""
    model: str | None = None
    """The model that the URL names, if any."""
    version: str | None = None

    @property
    def is_known(self) -> bool:
        """Otherwise the path is a client's own text, and only the handler can judge it."""
        return self.path in AT_ROOT


def find_route(method: str, path: str, model_name: str | None) -> Route:
    """`model_name` is the query parameter by which TorchServe's /invocations chooses a model."""
    if (method, path) == ("POST", "/"):
        return Route(TGI_ROOT)
    route = _match(path.strip("/"), model_name)
    if route.is_known and route.path != "info" and method not in ("POST", "PUT"):
        raise RequestError(f"/{route.path} takes a POST", status=405)
    return route


def _match(path: str, model_name: str | None) -> Route:
    if path == "invocations":
        return Route(model=model_name or None)
    if (found := UNVERSIONED.fullmatch(path)) and _is_route(found["path"]):
        return Route(found["path"], found["model"])
    for pattern in TORCHSERVE:
        if found := pattern.fullmatch(path):
            return Route(**{name: part for name, part in found.groupdict().items() if part})
    if _is_route(path):
        return Route(path)
    raise RequestError(
        "There is no such route. Try /v1/chat/completions, /v1/models or /predictions/NAME",
        status=404,
    )


def _is_route(path: str) -> bool:
    return path in AT_ROOT or bool(MODEL_LIST.fullmatch(path))
