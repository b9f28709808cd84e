"""A run from start to end: read the input, skip what is answered, and answer the rest."""

import sqlite3
import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from inf2serve.errors import SetupError
from inf2serve.tools.batch.backlog import Backlog
from inf2serve.tools.batch.job import BadLine, BatchResult, Target, is_rejection, read_job
from inf2serve.tools.batch.output import OutputFile, Record
from inf2serve.tools.lines import read_lines
from inf2serve.tools.report import progress


@dataclass
class Tally:
    lines: int
    kept: int
    """Answers that an earlier run wrote."""
    answered: int = 0
    failed: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0

    def add(self, result: BatchResult) -> None:
        if result.failure:
            self.failed += 1
            return
        inputs, cached, outputs = _token_counts(result.record["response"]["body"])
        self.answered += 1
        self.input_tokens += inputs
        self.cached_tokens += cached
        self.output_tokens += outputs

    def describe(self, seconds: float) -> str:
        text = f"{self.lines:,} lines: {self.answered:,} answered, {self.failed:,} failed"
        if self.kept:
            text += f", {self.kept:,} kept from an earlier run"
        if left := self.lines - self.kept - self.answered - self.failed:
            text += f", {left:,} left. Run the same command to resume"
        if self.input_tokens:
            text += (
                f".\nIn {seconds:,.1f} s: {self.input_tokens:,} input tokens, of which "
                f"{self.cached_tokens / self.input_tokens:.0%} were cached, and "
                f"{self.output_tokens:,} output tokens ({self.output_tokens / seconds:,.1f}/s)"
            )
        return f"{text}."


def run_batch(target: Target, input_path: Path, output_path: Path, model: str | None) -> Tally:
    """`model` replaces the `model` of every body."""
    try:
        with closing(Backlog()) as backlog:
            _read_input(input_path, backlog, target.name, model)
            with closing(OutputFile(output_path)) as output:
                keep = partial(_keep, backlog, input_path, output_path)
                output.resume(keep, is_own=partial(_is_own, backlog))
                return _answer(target, backlog, output)
    except sqlite3.OperationalError as error:
        raise SetupError(
            f"Cannot sort {input_path} in a temporary file: {error}; "
            "set TMPDIR to a folder with room for it twice over"
        ) from None


def _read_input(path: Path, backlog: Backlog, served: str | None, model: str | None) -> None:
    for line, text in read_lines(path):
        try:
            backlog.add(read_job(line, text, served, model))
        except BadLine as error:
            backlog.add_bad_line(line, error)
    if not backlog.num_jobs:
        first = next(backlog.bad_lines(), None)
        cause = f"line {first.line}: {first.failure}" if first else "it is empty"
        raise SetupError(
            f"{path} holds no request ({cause}). Each line of a batch file is one JSON object, "
            'such as {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "Hi"}}'
        )


def _keep(backlog: Backlog, input_path: Path, output_path: Path, answer: Record) -> None:
    """An answer to some other request is neither passed off as this one's nor thrown away."""
    line, id = backlog.find(answer["custom_id"])
    if id != answer["id"]:
        cause = (
            f"another request or model than line {line} of {input_path} now has"
            if line
            else f"no valid line of {input_path}"
        )
        raise SetupError(
            f"The result for custom_id {answer['custom_id']!r} in {output_path} is for {cause}; "
            "name another output file, or remove that result"
        )
    backlog.mark_answered(line)


def _is_own(backlog: Backlog, record: Record) -> bool:
    """OpenAI's own error files look like ours, so only the input can tell them apart."""
    line, _ = backlog.find(record["custom_id"])
    return bool(line) or is_rejection(record)


def _answer(target: Target, backlog: Backlog, output: OutputFile) -> Tally:
    tally = Tally(backlog.num_jobs + backlog.num_bad_lines, backlog.num_answered)

    def record(result: BatchResult, advance: Callable[[], None] = lambda: None) -> None:
        output.write(result.record)
        tally.add(result)
        advance()
        if result.failure:  # It may quote the input, whose text must not drive the terminal.
            failure = "".join(each if each.isprintable() else " " for each in result.failure)
            print(f"line {result.line}: {failure}", file=sys.stderr)

    began = time.monotonic()
    try:
        for result in backlog.bad_lines():
            record(result)
        if left := backlog.num_jobs - backlog.num_answered:
            with target.started(), progress(f"Answering {left:,} lines", left) as advance:
                began = time.monotonic()
                target.run(backlog.jobs(), partial(record, advance=advance))
    finally:
        print(tally.describe(time.monotonic() - began))
    return tally


def _token_counts(body: Any) -> tuple[int, int, int]:
    """Input, cached and output tokens, by the names that chat, Responses or Messages gives them."""
    try:
        usage = body["usage"]
        inputs, outputs = (
            ("prompt", "completion") if "prompt_tokens" in usage else ("input", "output")
        )
        details = usage.get(f"{inputs}_tokens_details") or {}
        apart = int(usage.get("cache_read_input_tokens") or 0)  # Not among Messages' input tokens.
        cached = int(details.get("cached_tokens") or apart)
        total = int(usage[f"{inputs}_tokens"]) + (0 if details else apart)
        return total, cached, int(usage.get(f"{outputs}_tokens") or 0)
    except (LookupError, TypeError, ValueError, AttributeError):
        return 0, 0, 0
