"""Which requests wait and which hold slots, and whose turn it is."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import count

from inf2serve.engine.request import MOST_OVERTAKEN, Request
from inf2serve.engine.sequence import SequenceState
from inf2serve.engine.slots import Slots
from inf2serve.runners.base import Runner


class Roster:
    """Turns go to the group that holds the fewest slots, then by priority, then by age."""

    def __init__(self, runner: Runner) -> None:
        self.slots, self._abilities = Slots(runner), runner.abilities
        self.waiting: dict[Request, SequenceState] = {}
        self.running: dict[Request, SequenceState] = {}
        self._arrivals = count()

    def add(self, request: Request) -> SequenceState:
        self.waiting[request] = SequenceState(request, self._abilities, next(self._arrivals))
        return self.waiting[request]

    def remove(self, request: Request) -> None:
        """A slot is released here and nowhere else, whatever ended its request."""
        self.waiting.pop(request, None)
        if sequence := self.running.pop(request, None):
            self.slots.release(sequence)

    def preempt(self) -> SequenceState | None:
        """If a group has no slot while another has several, send one of those back to wait.

        It keeps its tokens, and prefills them again when its turn comes.
        """
        if not self.waiting or self._has_room:
            return None
        held = self._held()
        [(group, most)] = held.most_common(1)
        if most < 2 or all(held[request.group] for request in self.waiting):
            return None
        members = [each for each in self.running.values() if each.request.group is group]
        sequence = min(members, key=lambda each: each.num_launched)
        self.remove(sequence.request)
        self.waiting[sequence.request] = sequence
        return sequence

    def prompts(self, begun: list[SequenceState]) -> Iterator[SequenceState]:
        """The sequences that have `begun` to prefill and those that can, in turn.

        A waiting sequence gets its slot as it is yielded.
        """
        begun, admits = list(begun), True
        while turns := begun + list(self.waiting.values() if admits and self._has_room else ()):
            sequence = self._first(turns)
            if sequence in begun:
                begun.remove(sequence)
                yield sequence
            elif admits := self.slots.assign(sequence):
                self.running[sequence.request] = self.waiting.pop(sequence.request)
                for other in self.waiting.values():
                    other.times_overtaken += other.arrival < sequence.arrival
                if not sequence.has_output:
                    sequence.num_reused, sequence.prompt_scores = sequence.num_cached, []
                yield sequence

    @property
    def _has_room(self) -> bool:
        return len(self.running) < self._abilities.num_slots

    def _held(self) -> Counter[object]:
        return Counter(request.group for request in self.running)

    def _first(self, sequences: list[SequenceState]) -> SequenceState:
        held = self._held()

        def turn(sequence: SequenceState) -> tuple[int, float, int]:
            request = sequence.request
            priority = request.priority if sequence.times_overtaken < MOST_OVERTAKEN else -math.inf
            others = held[request.group] - (request in self.running)
            return others, priority, sequence.arrival

        return min(sequences, key=turn)
