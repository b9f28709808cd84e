"""python -m benchmarks.batch_speed MODEL: `inf2serve batch` beside a plain client."""

import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from random import Random
from statistics import median
from typing import Annotated

import typer

from inf2serve.checkpoint import Checkpoint
from inf2serve.tools.batch.job import BatchResult, Job, Target, read_job
from inf2serve.tools.batch.local import LocalTarget
from inf2serve.tools.batch.remote import RemoteTarget
from inf2serve.tools.batch.run import run_batch
from inf2serve.tools.bench.load import random_prompts
from inf2serve.tools.report import table
from tests.support.server import make_archive, serve

DOCUMENTS, QUESTIONS = 32, 4
DOCUMENT_TOKENS, QUESTION_TOKENS, OUTPUT_TOKENS = 400, 16, 32
CONFIG = {"handler": {"batch_size": 16, "max_length": 512}}


def new_lines() -> list[str]:
    """Each question is asked about every document in turn, as a loop over questions would."""
    random, lines = Random(), []
    documents = list(random_prompts(DOCUMENTS, DOCUMENT_TOKENS, random))
    for question in random_prompts(QUESTIONS, QUESTION_TOKENS, random):
        for document in documents:
            body = {"prompt": f"{document}\n{question}", "max_tokens": OUTPUT_TOKENS}
            body |= {"temperature": 0, "ignore_eos": True}
            lines.append(json.dumps({"custom_id": len(lines), "url": "completions", "body": body}))
    return lines


def in_file_order(target: Target) -> float:
    jobs: list[Job] = [read_job(0, line, None, None) for line in new_lines()]
    results: list[BatchResult] = []
    began = time.perf_counter()
    target.run(iter(jobs), results.append)
    assert not any(result.failure for result in results)
    return time.perf_counter() - began


def as_batch(target: Target) -> float:
    """The time includes sorting the file, and loading a model."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "in.jsonl")
        source.write_text("\n".join(new_lines()))
        began = time.perf_counter()
        assert not run_batch(target, source, Path(folder, "out.jsonl"), None).failed
        return time.perf_counter() - began


def main(model: str, rounds: Annotated[int, typer.Option(min=1)] = 3) -> None:
    with tempfile.TemporaryDirectory() as root:
        config = Path(root, "config.yaml")
        config.write_text(json.dumps(CONFIG))
        with serve(make_archive(Path(root, "m"), Checkpoint.open(model).path, CONFIG)) as server:
            remote = RemoteTarget(server.openai_url(), None, 32, timeout_s=600, patience_s=600)
            ways: dict[str, Callable[[], float]] = {
                "A client that keeps the file's order": lambda: in_file_order(remote),
                "`batch URL`": lambda: as_batch(remote),
                "`batch MODEL`": lambda: as_batch(LocalTarget(model, config)),
            }
            runs = [[run() for run in ways.values()] for _ in range(rounds)]
    first, *_ = medians = [median(each) for each in zip(*runs, strict=True)]
    rows = [[name, seconds, first / seconds] for name, seconds in zip(ways, medians, strict=True)]
    print(table(["Sent by", "Seconds", "Times as fast"], rows))


if __name__ == "__main__":
    typer.run(main)
