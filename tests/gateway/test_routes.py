"""Which model and which route a request reaches, and what the other ports answer."""

import json

import pytest

from inf2serve.errors import SetupError
from inf2serve.gateway import sockets
from inf2serve.gateway.routes import AT_ROOT
from tests.gateway.conftest import until
from tests.gateway.fakes import write_archive

pytestmark = pytest.mark.anyio

PATHS = {f"/{path}": path for path in AT_ROOT} | {
    "/": "compat_generate",
    "/predictions/m": "",
    "/predictions/m/1.0": "",
    "/predictions/m/1.0/v1/chat/completions": "v1/chat/completions",
    "/predictions/m/v1/chat/completions": "v1/chat/completions",
    "/predictions/m/tokenize": "tokenize",
    "/predictions/m/1.0/v1/new%0D%C3%A9": "v1/new%0D%C3%A9",
    "/invocations": "",
    "/invocations?model_name=m": "",
    "/models/m/invoke": "",
    "/v1/models/m:predict": "",
    "/v2/models/m/infer": "",
}


@pytest.mark.parametrize("has_unix_sockets", [True, False])
async def test_the_handler_is_told_each_route(serve, host, monkeypatch, has_unix_sockets):
    monkeypatch.setattr(sockets, "HAS_UNIX_SOCKETS", has_unix_sockets)
    gateway = await serve()
    for url, path in PATHS.items():
        await gateway.ask(url, headers={"url_path": "forged", "Cookie": "a"}, model="m")
        _, headers, _, body = host.requests[-1]
        assert (headers.getall("url_path"), body) == ([path], b'{"model": "m"}')
        assert headers["Content-Type"] == "application/json" and "Cookie" not in headers


async def test_what_is_unknown_never_reaches_a_replica(serve, host):
    gateway = await serve()
    for path in ["/models", "/v1/embeddings", "/predictions/n", "/predictions/m/a.txt"]:
        assert (await gateway.post(path)).status == 404
    assert (await gateway.get("/")).status == 404
    assert (await gateway.get("/v1/chat/completions")).status == 405
    reply = await gateway.post(model="gpt-4")
    assert (reply.status, (await reply.json())["error"]["code"]) == (404, "model_not_found")
    reply = await gateway.post("/v1/messages", model="claude")
    assert (reply.status, (await reply.json())["error"]["type"]) == (404, "not_found_error")
    reply = await gateway.post("/generate", model="other")
    assert (reply.status, (await reply.json())["error_type"]) == (404, "validation")
    assert not host.requests


async def test_hugging_faces_clients_need_not_know_the_models_name(serve):
    gateway = await serve()
    for name in ["tgi", "dummy", "http://127.0.0.1:8080"]:
        assert (await gateway.ask("/v1/chat/completions", model=name))["model"] == "m"
    assert (await gateway.get("/info")).status == 200


async def test_where_the_url_chooses_the_body_may_name_anything(serve):
    gateway = await serve()
    for path in ["/predictions/m/1.0/v1/completions", "/invocations"]:
        assert (await gateway.ask(path, model="anything"))["model"] == "m"
    assert (await gateway.ask("/generate"))["model"] == "m"


async def test_several_models_share_the_port(serve, model, tmp_path):
    gateway = await serve(model, write_archive(tmp_path / "n", adapters=["org/lora"]))
    assert (await gateway.ask(model="m"))["model"] == "m"
    assert (await gateway.ask(model="org/lora"))["model"] == "n"
    assert (await gateway.ask("/predictions/n", model="m"))["model"] == "n"
    assert (await gateway.ask("/invocations?model_name=n"))["model"] == "n"
    for encoding in ["utf-8-sig", "utf-16"]:
        assert (await gateway.ask(data='{"model": "n"}'.encode(encoding)))["model"] == "n"
    for body in [b"text", b'{"model": 5}', b'{"model": "\\ud800"}', b'{"a":' + b"[" * 10**5]:
        reply = await gateway.post("/invocations", data=body)
        assert reply.status == 400 and b"m, n, org/lora" in reply.body

    async def ids(path):
        return [each["id"] for each in json.loads((await gateway.get(path)).body)["data"]]

    assert await ids("/v1/models") == ["m", "n", "org/lora"]
    assert await ids("/predictions/n/1.0/v1/models") == ["n", "org/lora"]
    assert json.loads((await gateway.get("/v1/models/org/lora")).body)["id"] == "org/lora"
    assert (await gateway.get("/v1/models/nope")).status == 404


async def test_an_adapter_of_two_models_is_chosen_by_url(serve, tmp_path):
    gateway = await serve(*(write_archive(tmp_path / name, adapters=["x"]) for name in "ab"))
    assert (await gateway.post(model="x")).status == 400
    assert (await gateway.ask("/predictions/b", model="x"))["model"] == "b"


async def test_tgis_adapter_id_is_seen_as_the_adapter(serve, host, tmp_path):
    gateway = await serve(write_archive(tmp_path / "a", adapters=["x"]))
    gateway.later("/generate", parameters={"adapter_id": "x", "priority": 3}, pause="open")
    await until(lambda: host.requests)
    [call] = gateway.server.gateway.calls
    assert (call.adapter, call.glimpse.priority) == ("x", 3)


async def test_a_replica_is_told_what_its_model_was_loaded_by(serve, host, model):
    await serve(model)
    assert host.running[0].env["INF2SERVE_MODEL_SOURCE"] == str(model)


async def test_two_models_cannot_have_one_name(serve, model):
    with pytest.raises(SetupError, match="Two models are named m"):
        await serve(model, model)


async def test_requests_wait_while_the_model_loads(serve, host):
    host.can_load.clear()
    gateway = await serve(wait=False)
    waiting = gateway.later(model="m")
    await until(lambda: gateway.waiting)
    assert [(await gateway.get(path)).status for path in ["/ping", "/v1/models"]] == [503, 503]
    assert (await gateway.post(model="perhaps-an-adapter")).status == 503
    host.can_load.set()
    assert (await waiting).status == 200
    assert (await gateway.get("/health")).status == 200


async def test_management_describes_all_replicas_and_changes_nothing(serve, host, model):
    gateway = await serve(replicas=2)
    listed = json.loads((await gateway.get("/models", 1)).body)
    assert listed == {"models": [{"modelName": "m", "modelUrl": str(model)}]}
    assert json.loads((await gateway.get("/models?limit=0", 1)).body)["nextPageToken"] == "0"
    for path in ["/models/m", "/models/m/1.0", "/models/m/all"]:
        [account] = json.loads((await gateway.get(path, 1)).body)
        workers = [(worker["id"], worker["status"]) for worker in account["workers"]]
        assert (account["minWorkers"], workers) == (2, [("0", "READY"), ("1", "READY")])
    for method in ["PUT", "POST", "DELETE"]:
        assert (await gateway.get("/models/m?min_worker=0", 1, method)).status == 405
    assert (await gateway.get("/models/m?customized=True", 1)).status == 400
    assert (await gateway.get("/models/n", 1)).status == 404
    assert not host.requests
