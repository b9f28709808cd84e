import json
from contextlib import suppress

import httpx
import psutil
import pytest
import transformers

from tests.support.checkpoints import reference_greedy
from tests.support.processes import eventually
from tests.support.server import make_archive, serve

pytestmark = pytest.mark.server

DEGREES = {"opt": 4, "llama": 2}


@pytest.fixture(scope="module")
def server(checkpoints, tmp_path_factory):
    root, settings = tmp_path_factory.mktemp("archives"), {"device": "cpu", "amp": "f32"}
    archives = [
        make_archive(root / name, checkpoints[name], {"handler": settings | {"tp_degree": degree}})
        for name, degree in DEGREES.items()
    ]
    with serve(*archives) as served:
        yield served


def ranks(server, name):
    worker = psutil.Process(server.worker_pids(name)[0])
    processes = [worker, *worker.children(recursive=True)]
    assert len(processes) == DEGREES[name]
    return processes


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def assert_answers(server, name, folder):
    text = "Today the weather is"
    body = {"prompt": text, "max_new_tokens": 12, "ignore_eos": True, "echo": False}
    reply = httpx.post(server.url(name), json=body, timeout=120).raise_for_status()
    tokens = [token for line in reply.iter_lines() for token in json.loads(line)["tokens"]]
    prompt = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    assert tokens == reference_greedy(folder, prompt, 12)


def test_ranks_give_the_unsharded_tokens(server, checkpoints, family):
    assert_answers(server, family, checkpoints[family])


def test_ranks_listen_on_loopback_only(server, family):
    for process in ranks(server, family):
        assert {each.laddr.ip for each in process.net_connections()} == {"127.0.0.1"}


def test_the_server_recovers_from_an_idle_rank_s_death_unasked(server, checkpoints):
    before = ranks(server, "llama")
    before[1].kill()
    eventually(lambda: all(map(is_gone, before)) and "Rank 1 was killed by signal 9" in server.log)
    eventually(lambda: set(server.worker_pids("llama")) - {before[0].pid})
    assert_answers(server, "llama", checkpoints["llama"])
    assert not set(ranks(server, "llama")) & set(before)


def test_ranks_die_with_their_worker(server, checkpoints):
    before = ranks(server, "opt")
    before[0].kill()
    eventually(lambda: all(map(is_gone, before)))
    eventually(lambda: set(server.worker_pids("opt")) - {before[0].pid})
    assert_answers(server, "opt", checkpoints["opt"])
