"""Which trials `doctor --deep` makes, and how it watches each one in a process of its own.

A trial compiles, loads and checks one tiny model. Neuron's runtime holds its cores until the
process ends, and may crash or hang it, so no two trials share one.
"""

import itertools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from rich.text import Text

from inf2serve.checkpoint.families import FAMILIES
from inf2serve.config import Settings
from inf2serve.errors import SetupError
from inf2serve.runners import lifeline
from inf2serve.runners.choice import choose_device
from inf2serve.runners.neuron import failures, sdk
from inf2serve.tools.doctor.redaction import redact, secret_variables
from inf2serve.tools.report import Result, pairs

STEPS = ("prepare", "compile", "load", "check")
SHORT, LONG = 128, 4096
"""From 4,096 tokens, AWS's libraries change to a flash attention kernel."""
SHARED_KEYS = {"device", "neuron_library", "neuron_graphs", "neuron_cc_flag", "tp_degree", "amp"}
"""What the trials take from a config. Its other keys describe a model, or have their own trial."""
OPTIONS: dict[str, dict[str, dict[str, Any]]] = {
    "opt": {"f16": {"amp": "f16"}},
    "llama": {
        "f32 on one core": {"amp": "f32", "tp_degree": 1},
        "int8": {"quantize": "int8"},
        "speculation": {"speculation": 3},
        "on_device_sampling": {"on_device_sampling": True},
        "nki_kernel": {"nki_kernel": True},
    },
}
"""Settings that change the Neuron graphs, by the family that each is tried on."""

COMMAND = [sys.executable, "-u", "-m", f"{__package__}.attempt"]
JOB, JOURNAL, OUTPUT = "job.json", "journal.jsonl", "output.log"
GRACE_S = 60
"""A trial times itself once it has started. This much later, it is killed from outside."""
LINES_KEPT, LONGEST_LINE = 60, 500


class Trial(NamedTuple):
    label: str
    family: str
    settings: dict[str, Any]
    length: int

    @property
    def name(self) -> str:
        return f"{self.label}, {self.length} tokens"

    def shortened(self) -> "Trial | None":
        """The same trial without the long bucket, to tell whether that is what fails."""
        return self._replace(length=SHORT) if self.length > SHORT else None


def shared_settings(settings: Settings) -> dict[str, Any]:
    return settings.model_dump(mode="json", include=SHARED_KEYS, exclude_unset=True)


def plan_trials(shared: dict[str, Any], only: str) -> list[Trial]:
    """Those whose name contains `only`."""
    trials = []
    for suffix, settings in _back_ends(shared).items():
        trials += [Trial(family + suffix, family, settings, LONG) for family in FAMILIES]
        if settings.get("device") == "neuron":
            trials += [
                Trial(f"{family}, {name}{suffix}", family, settings | option, SHORT)
                for family, options in OPTIONS.items()
                for name, option in options.items()
            ]
    if not (chosen := [trial for trial in trials if only.lower() in trial.name]):
        names = "; ".join(trial.name for trial in trials)
        raise SetupError(f"No trial has {only!r} in its name. They are: {names}")
    return chosen


def _back_ends(shared: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each way of running a model here, by the words that it adds to a trial's name."""
    settings = Settings(**shared)
    with suppress(SetupError):  # The checks of the host report it.
        if choose_device(settings) == "neuron":
            shared = {"tp_degree": 2} | shared | {"device": "neuron"}
            library = sdk.choose_library(settings.neuron_library)
            if library == "nxdi" and settings.neuron_graphs == "auto":
                # Left to itself, `auto` would hide a failure of one kind by using the other.
                kinds = ("step", "stock")
                return {f", {kind} graphs": shared | {"neuron_graphs": kind} for kind in kinds}
    return {"": shared}


def run_trial(trial: Trial, timeout_s: float) -> Result:
    with tempfile.TemporaryDirectory(prefix="inf2serve-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        buckets = sorted({SHORT, trial.length})
        sizes = {"batch_size": 2, "n_positions": buckets, "context_length_estimate": buckets}
        settings = trial.settings | sizes | {"max_length": trial.length}
        job = {"family": trial.family, "settings": settings, "timeout_s": timeout_s}
        (folder / JOB).write_text(json.dumps(job))
        (folder / JOURNAL).write_text(json.dumps({"step": STEPS[0], "at": time.time()}) + "\n")
        status = _run_process(folder, timeout_s + GRACE_S)
        result = _read_journal(folder, status, timeout_s)
        passed = result["outcome"] in ("ok", "skipped")
        logs = {} if passed else _excerpts(folder)
    return {
        "check": trial.name,
        "passed": passed,
        "settings": pairs(settings),
        "logs": logs,
    } | result


def _run_process(folder: Path, limit_s: float) -> int | None:
    """Its status, or None if it had to be killed. A compiler that it started ends with it."""
    secrets = secret_variables()  # A tiny model needs none, so no log can hold one.
    variables = {name: value for name, value in os.environ.items() if name not in secrets}
    with (folder / OUTPUT).open("wb") as output:
        process = lifeline.start(COMMAND, variables, stdout=output, stderr=output, cwd=folder)
    assert process.stdin
    try:
        with process.stdin:  # Its `lifeline`.
            return process.wait(limit_s)
    except subprocess.TimeoutExpired:
        return None
    finally:
        process.kill()
        with suppress(subprocess.TimeoutExpired):  # One that is stuck in the driver cannot end.
            process.wait(GRACE_S)


def _read_journal(folder: Path, status: int | None, timeout_s: float) -> Result:
    """It has a line for the start of each step, and one for the outcome if the trial got there."""
    entries = [json.loads(line) for line in (folder / JOURNAL).read_text().splitlines()]
    if "outcome" not in entries[-1]:
        # A trial's own timer ends it with status 1.
        if status in (None, 1) and time.time() - entries[0]["at"] >= timeout_s:
            outcome, finding = "HUNG", f"not done in {timeout_s:g} s, which --timeout sets"
        else:
            ending = signal.strsignal(-status) if status and status < 0 else f"status {status}"
            outcome, finding = "CRASHED", f"the process ended: {ending}"
        entries.append({"at": time.time(), "outcome": outcome, "finding": finding})
    *steps, last = entries
    place = "" if last["outcome"] in ("ok", "skipped") else f"At {steps[-1]['step']}: "
    seconds = {a["step"]: round(b["at"] - a["at"], 2) for a, b in itertools.pairwise(entries)}
    return {"outcome": last["outcome"], "finding": place + last["finding"], "seconds": seconds}


def _excerpts(folder: Path) -> dict[str, str]:
    """The parts of the logs that say why a trial failed, by title."""
    ours = _lines(*folder.rglob("compile.log"))
    is_error = re.compile("|".join(symptom.pattern for symptom in failures.SYMPTOMS)).search
    errors = filter(is_error, ours + _lines(*folder.rglob("log-neuron-cc.txt")))
    excerpts = {
        "The compiler's errors": list(dict.fromkeys(errors)),
        "The end of the compiler's log": ours,
        "The end of the trial's output": _lines(folder / OUTPUT),
    }
    return {
        title: "\n".join(map(_shorten, lines[-LINES_KEPT:]))
        for title, lines in excerpts.items()
        if lines
    }


def _lines(*paths: Path) -> list[str]:
    texts = (Text.from_ansi(path.read_text(errors="replace")).plain for path in paths)
    return [line for text in texts for line in text.splitlines() if line.strip()]


def _shorten(line: str) -> str:
    """Cut from the middle, since the compiler's words may follow a long command line."""
    line, half = redact(line), LONGEST_LINE // 2  # First, or half of a secret could be left.
    return line if len(line) <= LONGEST_LINE else f"{line[:half]} ... {line[-half:]}"
