"""TorchServe's gRPC inference API, whose own server cannot tell that a call was abandoned."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, message_factory, text_format

from inf2serve.gateway.call import Call, Caller, request_id
from inf2serve.gateway.core import Gateway
from inf2serve.gateway.routes import Route
from inf2serve.protocols.admission import offered_keys
from inf2serve.protocols.limits import BODY_BYTES

SERVICE = "org.pytorch.serve.grpc.inference.InferenceAPIsService"
LONGEST_MESSAGE = BODY_BYTES * 3 // 2
"""A body a little over the limit gets the same error as over HTTP."""
MESSAGES = """
name: "inf2serve_inference.proto" syntax: "proto3"
message_type {
  name: "Input"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type: TYPE_BYTES }
}
message_type {
  name: "Request"
  field { name: "model_name" number: 1 type: TYPE_STRING }
  field { name: "model_version" number: 2 type: TYPE_STRING }
  field { name: "input" number: 3 type_name: "Input" label: LABEL_REPEATED }
}
message_type {
  name: "Response"
  field { name: "content" number: 1 type: TYPE_BYTES }
}
"""
"""On the wire these are TorchServe's messages. A prediction and a ping's answer look alike."""

_TYPES = message_factory.GetMessages(
    [text_format.Parse(MESSAGES, descriptor_pb2.FileDescriptorProto())]
)


class GrpcCaller(Caller):
    """Its answer is one message, and so is an error, as under a plain TorchServe."""

    def __init__(self, request: Any, metadata: dict[str, Any]) -> None:
        inputs = {each.key: each.value for each in request.input}
        authorization = inputs.get("authorization", b"").decode("latin-1")
        self.keys = offered_keys(
            authorization or metadata.get("authorization", ""), metadata.get("x-api-key", "")
        )
        self.headers = {}
        self.answer = bytearray()
        self._body = inputs.get("body") or inputs.get("data") or b""
        self._route = Route("", request.model_name, request.model_version or None)

    def route(self) -> Route:
        return self._route

    async def read(self) -> AsyncIterator[bytes]:
        yield self._body

    async def send(self, status: int, content_type: str, body: bytes) -> None:
        self.answer[:] = body

    async def write(self, content_type: str, chunk: bytes) -> None:
        self.answer += chunk

    def restart(self) -> None:
        self.answer.clear()

    async def end(self) -> None:
        pass

    async def deliver(self) -> bool:
        return True


@asynccontextmanager
async def listening(gateway: Gateway, address: str) -> AsyncIterator[None]:
    async def predict(request: Any, context: Any) -> Any:
        metadata = dict(context.invocation_metadata())
        call, caller = (
            Call(request_id(metadata.get("x-request-id", ""))),
            GrpcCaller(request, metadata),
        )
        context.set_trailing_metadata([("x-request-id", call.id)])
        await gateway.serve(call, caller)
        return _TYPES["Response"](content=bytes(caller.answer))

    async def stream(request: Any, context: Any) -> AsyncIterator[Any]:
        yield await predict(request, context)

    async def ping(request: Any, context: Any) -> Any:
        status = b"Healthy" if gateway.is_healthy else b"Unhealthy"
        return _TYPES["Response"](content=b'{"status": "%s"}' % status)

    coding = _TYPES["Request"].FromString, _TYPES["Response"].SerializeToString
    methods = {
        "Predictions": grpc.unary_unary_rpc_method_handler(predict, *coding),
        "StreamPredictions": grpc.unary_stream_rpc_method_handler(stream, *coding),
        "Ping": grpc.unary_unary_rpc_method_handler(ping, *coding),
    }
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(SERVICE, methods)],
        options=[("grpc.max_receive_message_length", LONGEST_MESSAGE), ("grpc.so_reuseport", 0)],
    )
    server.add_insecure_port(address)
    await server.start()
    try:
        yield
    finally:
        is_drained = gateway.is_draining and not gateway.calls
        await server.stop(grace=10 if is_drained else None)  # For answers still on their way.
