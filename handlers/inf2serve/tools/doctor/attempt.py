"""One trial's own process. It finds its job in the working directory, and keeps a journal there."""

import faulthandler
import json
import logging
import time
import traceback
from pathlib import Path
from typing import Any

from inf2serve.checkpoint import Checkpoint
from inf2serve.config import Settings
from inf2serve.errors import SetupError
from inf2serve.runners import lifeline, neuron
from inf2serve.runners.base import Runner
from inf2serve.runners.neuron.failures import CompileError
from inf2serve.tools.doctor import tiny_model
from inf2serve.tools.doctor.trials import JOB, JOURNAL
from inf2serve.tools.subject import Subject
from inf2serve.tools.verify.verdict import verify

NEW_TOKENS = 6


class TimedSubject(Subject):
    """Notes in the journal where `verify` passes from one step to the next."""

    def load(self) -> Runner:
        if self.settings.device == "neuron":
            _note(step="compile")
            neuron.compile_model(self.checkpoint, self.settings)
        _note(step="load")
        runner = super().load()
        _note(step="check")
        return runner


def attempt(family: str, settings: Settings, folder: Path) -> tuple[str, str]:
    """The outcome and the finding. What is refused by design is skipped."""
    if not tiny_model.is_known_to_transformers(family):
        return "skipped", f"this version of transformers has no {family} to compare with"
    tiny_model.make_tiny_model(family, folder / "model")
    # A new cache, so that the compiler really runs and the user's own cache is left alone.
    settings = settings.replace(compile_cache=str(folder / "cache"))
    subject = TimedSubject(family, Checkpoint.open(folder / "model"), settings)
    try:
        subject.check()
    except SetupError as refusal:
        return "skipped", str(refusal)

    cases = verify(subject, NEW_TOKENS).results
    if wrong := [case for case in cases if not case["passed"]]:
        first = f"{wrong[0]['case']}: {wrong[0]['divergence']['cause']}"
        return (
            "WRONG",
            f"{len(wrong)} of {len(cases)} cases differ from transformers, first {first}",
        )
    error = max(case["logit_error"] or 0 for case in cases)
    return "ok", f"{len(cases)} cases agree" + (f", logit error {error:.2g}" if error else "")


def _note(**entry: Any) -> None:
    with Path(JOURNAL).open("a") as journal:
        print(json.dumps(entry | {"at": time.time()}), file=journal)


def main() -> None:
    lifeline.end_with_parent()
    job = json.loads(Path(JOB).read_text())
    # Both print where every thread is. The timer fires even if native code holds the interpreter.
    faulthandler.enable()
    faulthandler.dump_traceback_later(job["timeout_s"], exit=True)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("inf2serve").setLevel(logging.INFO)
    try:
        outcome, finding = attempt(job["family"], Settings(**job["settings"]), Path.cwd())
    except Exception as error:  # Whatever it is, it is what the report is for.
        traceback.print_exc()
        outcome, finding = "FAILED", _explain(error)
    _note(outcome=outcome, finding=finding)


def _explain(error: Exception) -> str:
    if isinstance(error, CompileError):
        return f"({error.kind}) {error.cause}"  # Its message names a log that will be gone.
    return str(error) if isinstance(error, SetupError) else f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    main()
