"""Waiting: its order, its bounds, and where a request goes when its turn comes."""

import asyncio
import json

import pytest

from inf2serve.engine.request import MOST_OVERTAKEN
from inf2serve.gateway import core
from inf2serve.gateway.room import CALL_BYTES
from tests.gateway.conftest import bearer, until
from tests.gateway.fakes import write_archive

pytestmark = pytest.mark.anyio

PLACES = 3
A, B = bearer("key-a"), bearer("key-b")


async def fill(gateway, host, headers=None):
    """Take every place of one replica, until the gate named full opens."""
    holders = [gateway.later(headers=headers, pause="full") for _ in range(PLACES)]
    await until(lambda: len(host.requests) == PLACES)
    return holders


async def test_hundreds_wait_and_each_gets_its_own_reply(serve, host):
    gateway = await serve()
    await fill(gateway, host)
    tasks = [gateway.later(echo=number) for number in range(400)]
    await until(lambda: gateway.waiting == 400)
    assert len(host.requests) == PLACES
    assert await gateway.total("inf2serve_queued_requests") == 400
    assert await gateway.total("inf2serve_open_requests") == 400 + PLACES
    host.gates["full"].set()
    replies = await asyncio.gather(*tasks)
    assert [json.loads(reply.body)["echo"] for reply in replies] == list(range(400))
    await until(lambda: not gateway.server.gateway.calls)
    assert await gateway.total("inf2serve_queue_bytes") == 0


async def test_a_client_that_leaves_gives_up_its_place_in_the_queue(serve, host):
    gateway = await serve()
    holders = await fill(gateway, host)
    leavers = [gateway.later() for _ in range(20)]
    await until(lambda: gateway.waiting == 20)
    for each in leavers:
        each.cancel()
    await until(lambda: not gateway.waiting)
    holders[0].cancel()
    await gateway.ask()
    assert len(host.requests) == PLACES + 1
    assert await gateway.total("inf2serve_requests_total", "cancelled") == 21


async def test_requests_left_before_their_first_token_do_not_pile_up_in_a_replica(serve, host):
    gateway = await serve()
    leavers = [gateway.later(queue="slot") for _ in range(PLACES)]
    await until(lambda: len(host.requests) == PLACES)
    for each in leavers:
        each.cancel()
    await until(lambda: not gateway.server.gateway.calls)
    waiting = gateway.later()
    await until(lambda: gateway.waiting)
    host.gates["slot"].set()
    assert (await waiting).status == 200


async def test_a_key_that_floods_does_not_starve_another(serve, host, key_file):
    gateway = await serve(api_key_file=key_file)
    holders = await fill(gateway, host, A)
    tasks = [gateway.later(headers=A, echo="a") for _ in range(30)]
    await until(lambda: gateway.waiting == 30)
    tasks += [gateway.later(headers=B, echo="b") for _ in range(3)]
    await until(lambda: gateway.waiting == 33)
    holders[0].cancel()
    await asyncio.gather(*tasks)
    assert [orders["echo"] for _, _, orders, _ in host.requests[PLACES:]] == [*"bbb", *"a" * 30]


async def test_keys_that_hold_as_much_take_turns(serve, host, key_file):
    gateway = await serve(api_key_file=key_file, api_key="c")
    holders = await fill(gateway, host, bearer("c"))
    tasks = [gateway.later(headers=A, echo="a") for _ in range(3)]
    await until(lambda: gateway.waiting == 3)
    tasks += [gateway.later(headers=B, echo="b") for _ in range(3)]
    await until(lambda: gateway.waiting == 6)
    holders[0].cancel()
    await asyncio.gather(*tasks)
    assert [orders["echo"] for _, _, orders, _ in host.requests[PLACES:]] == [*"ababab"]


async def order_served(gateway, host, calls):
    """Queue calls one by one, let them through one place, and give their `echo`s in that order."""
    holders, tasks = await fill(gateway, host, calls[0].get("headers")), []
    for call in calls:
        tasks.append(gateway.later(**call))
        await until(lambda: gateway.waiting == len(tasks))
    holders[0].cancel()
    await asyncio.gather(*tasks)
    return [orders["echo"] for _, _, orders, _ in host.requests[PLACES:]]


async def test_the_lowest_priority_number_goes_first(serve, host):
    priorities = {"d": 5, "b": None, "c": "soon", "a": -1, "e": "7", "f": 7.0}
    calls = [{"echo": name, "priority": priorities[name]} for name in "edbfca"]
    assert await order_served(await serve(), host, calls) == [*"abcdef"]


async def test_priority_starves_no_request(serve, host):
    calls = [{"echo": "late", "priority": 1}] + [{"echo": "urgent"}] * (MOST_OVERTAKEN + 3)
    assert (await order_served(await serve(), host, calls)).index("late") == MOST_OVERTAKEN


async def test_priority_gains_a_key_nothing_over_another(serve, host, key_file):
    calls = [{"headers": A, "echo": "a", "priority": -9}] * 2 + [{"headers": B, "echo": "b"}]
    assert await order_served(await serve(api_key_file=key_file), host, calls) == [*"baa"]


async def test_a_full_queue_refuses_the_key_that_filled_it(serve, host, key_file):
    capacity = 10 * (CALL_BYTES + 1000)
    gateway = await serve(api_key_file=key_file, queue_bytes=capacity)
    await fill(gateway, host, A)
    alice = [gateway.later(headers=A) for _ in range(7)]
    await until(lambda: gateway.waiting == 7)
    refused = await gateway.post(headers=A)
    assert (refused.status, refused.headers["Retry-After"]) == (429, "5")

    bob = [gateway.later(headers=B) for _ in range(7)]
    await until(lambda: sum(task.done() for task in alice + bob) == 7)
    assert await gateway.total("inf2serve_queue_bytes") <= capacity
    host.gates["full"].set()
    served = [
        sum(each.status == 200 for each in await asyncio.gather(*tasks)) for tasks in (alice, bob)
    ]
    assert served in ([2, 5], [3, 4])
    assert await gateway.total("inf2serve_responses_total", '"429"') == 8


async def test_a_body_counts_before_it_arrives_and_has_a_deadline(serve, monkeypatch):
    monkeypatch.setattr(core, "UPLOAD_S", 0.5)
    gateway = await serve(queue_bytes=2**20)
    head = b"POST /invocations HTTP/1.1\r\nHost: localhost\r\nContent-Length: 900000\r\n"
    reader, writer = await gateway.connect(head + b"Expect: 100-continue\r\n\r\n")
    assert b" 100 " in await reader.readuntil(b"\r\n\r\n")
    assert (await gateway.post(data=bytes(200_000))).status == 429
    assert b" 408 " in await reader.readline()
    writer.close()
    await gateway.ask(data=bytes(200_000))


async def test_tokenizing_does_not_wait_for_a_slot(serve, host):
    gateway = await serve()
    await fill(gateway, host)
    await gateway.ask("/tokenize")
    assert (await gateway.get("/v1/models")).status == 200


async def test_the_configs_queue_size_and_time_limit_hold(serve, host, tmp_path):
    config = {"jobQueueSize": 2, "clientTimeoutInMills": 1000}
    gateway = await serve(write_archive(tmp_path / "m", config))
    tasks = await fill(gateway, host)
    tasks += [gateway.later(pause="full") for _ in range(3)]
    assert sorted(reply.status for reply in await asyncio.gather(*tasks)) == [429] + [504] * 5
    assert "clientTimeoutInMills" not in host.running[0].config


def conversation(number, turns):
    system = {"role": "system", "content": "Be brief. " * 30}
    return [system, *({"role": "user", "content": f"{number}, {turn}"} for turn in range(turns))]


async def test_a_conversation_stays_on_its_replica(serve, host, tmp_path):
    gateway = await serve(write_archive(tmp_path / "m", {"handler": {"batch_size": 4}}), replicas=3)
    first_turns = [gateway.later(messages=conversation(each, 1), pause="all") for each in range(9)]
    await until(lambda: len(host.requests) == 9)
    host.gates["all"].set()
    homes = [json.loads(reply.body)["pid"] for reply in await asyncio.gather(*first_turns)]
    assert len(set(homes)) == 3
    for turns in (2, 3):
        for number in (4, 8, 0, 2, 7, 1, 3, 6, 5):
            assert (await gateway.ask(messages=conversation(number, turns)))["pid"] == homes[number]


async def test_a_prefix_draws_requests_until_its_replica_is_busy(serve, host):
    gateway = await serve(replicas=2)
    prefix = "Once upon a time " * 10
    home = (await gateway.ask(prompt=prefix + "a"))["pid"]
    for count in (1, 2):
        gateway.later(prompt=f"{prefix}{count}", pause="busy")
        await until(lambda count=count: len(host.requests) == 1 + count)
    assert [replica.worker.pid for replica, *_ in host.requests] == [home] * 3
    assert (await gateway.ask(prompt=prefix + "b"))["pid"] != home


async def test_one_keys_prompts_do_not_steer_anothers(serve, key_file):
    gateway = await serve(replicas=2, api_key_file=key_file)
    prompt = "Once upon a time " * 10
    pids = [(await gateway.ask(headers=key, prompt=prompt))["pid"] for key in (A, A, B)]
    assert pids[0] == pids[1] != pids[2]
