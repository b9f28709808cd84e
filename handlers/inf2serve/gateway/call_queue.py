"""The queue for one model's replicas: who goes next, and where."""

import asyncio
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection
from typing import NamedTuple

from inf2serve.engine.request import MOST_OVERTAKEN
from inf2serve.errors import RequestError
from inf2serve.gateway.affinity import WORTHWHILE_BYTES
from inf2serve.gateway.call import Call
from inf2serve.gateway.replica import Replica


class _KeyLane(NamedTuple):
    """Calls that queue together. One that waits for an adapter holds up none that do not."""

    key_name: str
    adapter: str | None


class CallQueue:
    """A free place goes to the key that holds the fewest. Keys that hold as many take turns."""

    def __init__(self, replicas: Collection[Replica], places: Callable[[Replica], int]) -> None:
        """`replicas` is a live view, and each takes as many calls at once as `places` says."""
        self.running: Counter[Replica] = Counter()
        self._replicas, self._places = replicas, places
        self._held: Counter[str] = Counter()
        self._lanes: dict[_KeyLane, OrderedDict[Call, asyncio.Future[Replica]]] = {}

    def waiting(self, key_name: str | None = None) -> int:
        lanes = self._lanes.items()
        return sum(len(calls) for lane, calls in lanes if key_name in (None, lane.key_name))

    async def enter(self, call: Call) -> Replica:
        """Wait for a place, which `leave` gives back. A call that is being retried goes first."""
        began, lane = time.monotonic(), _KeyLane(call.tenant.name, call.adapter)
        calls = self._lanes.setdefault(lane, OrderedDict())
        calls[call] = place = asyncio.get_running_loop().create_future()
        calls.move_to_end(call, last=not call.retries)
        self.advance()
        try:
            return await place
        except asyncio.CancelledError:
            if place.cancelled():
                self._remove(lane, call)
            else:  # The place came at the same moment.
                self.leave(call, place.result())
            raise
        finally:
            call.queue_s = (call.queue_s or 0) + time.monotonic() - began

    def leave(self, call: Call, replica: Replica) -> None:
        call.is_running = False
        self.running -= Counter([replica])
        self._held -= Counter([call.tenant.name])
        self.advance()

    def advance(self) -> None:
        """Fill every free place."""
        while self._lanes and (turn := self._next_turn()):
            lane, replicas = turn
            call = _next_call(self._lanes[lane])
            place = self._lanes[lane][call]
            self._remove(lane, call)
            if place.cancelled():
                continue
            if lane in self._lanes:
                self._lanes[lane] = self._lanes.pop(lane)  # To the back.
            replica = self._choose(call, replicas)
            replica.last_chosen = time.monotonic()
            call.is_running, call.replica = True, replica.number
            self.running[replica] += 1
            self._held[lane.key_name] += 1
            place.set_result(replica)

    def refuse_other_adapters(self, known: Collection[str]) -> None:
        """After a rollout, nothing may be left to serve a call that waits."""
        for lane, calls in self._lanes.items():
            if lane.adapter and lane.adapter not in known:
                for call in calls:
                    call.interrupt(RequestError("It is no longer served", "model", 404))

    def _remove(self, lane: _KeyLane, call: Call) -> None:
        if call in self._lanes.get(lane, ()):
            del self._lanes[lane][call]
            if not self._lanes[lane]:
                del self._lanes[lane]

    def _next_turn(self) -> tuple[_KeyLane, list[Replica]] | None:
        """The lane whose turn it is, and the replicas that could take its calls."""
        ready = [each for each in self._replicas if each.takes_calls]
        if free := [each for each in ready if self.running[each] < self._places(each)]:
            for lane in sorted(self._lanes, key=lambda lane: self._held[lane.key_name]):
                able = [each for each in free if not lane.adapter or lane.adapter in each.models]
                if able:
                    return lane, able
        return None

    def _choose(self, call: Call, replicas: list[Replica]) -> Replica:
        """The idlest, unless one that is not much busier has more of the prompt cached."""
        replicas = sorted(replicas, key=lambda each: (self.running[each], each.last_chosen))
        chosen = idlest = replicas[0]
        if not call.glimpse.prompt or len(self._replicas) == 1:
            return chosen
        most = idlest.prompts.shared_bytes(call)
        for replica in replicas[1:]:
            if self._is_much_busier(replica, idlest):
                continue
            if (shared := replica.prompts.shared_bytes(call)) >= most + WORTHWHILE_BYTES:
                chosen, most = replica, shared
        chosen.prompts.add(call)
        return chosen

    def _is_much_busier(self, replica: Replica, idlest: Replica) -> bool:
        busy, least = self.running[replica], self.running[idlest]
        would_wait = busy >= replica.release.slots and least < idlest.release.slots
        return would_wait or busy - least > replica.release.slots // 2


def _next_call(calls: Collection[Call]) -> Call:
    """By priority and then by age, unless the first in line is a retry or has waited its fill."""
    first = next(iter(calls))
    if first.retries or first.times_overtaken >= MOST_OVERTAKEN:
        return first
    chosen = min(calls, key=lambda call: call.glimpse.priority)
    first.times_overtaken += chosen is not first
    return chosen
