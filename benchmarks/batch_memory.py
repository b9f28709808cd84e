"""The peak memory of `inf2serve batch` by the size of its input, on a runner that takes no time.

Run it as `python -m benchmarks.batch_memory [LINES...]`.
"""

import json
import resource
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from inf2serve.runners.base import Output, Row
from inf2serve.tools import subject
from inf2serve.tools.batch.local import LocalTarget
from inf2serve.tools.batch.run import run_batch
from tests.support.checkpoints import make_checkpoint
from tests.support.runners import StandIn


class InstantRunner(StandIn):
    def step(self, rows: Sequence[Row]) -> Output:
        count = sum(row.num_logits(row.end) for row in rows)
        return Output([row.end for row in rows], torch.zeros(count, self.abilities.vocab_size))

    def copy(self, source: int, target: int, length: int) -> None:
        pass


def write_input(path: Path, count: int) -> None:
    with path.open("w") as file:
        for index in range(count):
            prompt = f"Desk {index % 100} answers briefly. Question {index}?"
            body = {"prompt": prompt, "max_tokens": 1, "user": "padding " * 100}
            entry = {"custom_id": f"request-{index}", "url": "/v1/completions", "body": body}
            print(json.dumps(entry), file=file)


def main(counts: Sequence[int]) -> None:
    subject.load_runner = lambda *_: InstantRunner(num_slots=16, step_tokens=1024)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = str(make_checkpoint(folder / "tiny", "llama"))
        for count in counts:
            write_input(folder / "in.jsonl", count)
            for run in ("first", "resumed"):
                run_batch(LocalTarget(model, None), folder / "in.jsonl", folder / str(count), None)
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
                print(f"Peak after the {run} run of {count:,} lines: {peak:.0f} MiB", flush=True)


if __name__ == "__main__":
    main([int(count) for count in sys.argv[1:]] or [1_000, 100_000])
