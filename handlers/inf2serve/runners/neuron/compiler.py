"""Compile in a process of its own, which needs no device and ends with the one that started it.

The libraries take their options from the environment, fork, litter the working directory and keep
gigabytes afterwards. None of that then touches a serving worker, or outlives it holding a lock.
"""

import importlib
import logging
import os
import pickle
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType

import psutil

from inf2serve.checkpoint import Checkpoint
from inf2serve.runners import host, lifeline
from inf2serve.runners.neuron import environment, failures, memory, patches
from inf2serve.runners.neuron.blueprint import Blueprint
from inf2serve.runners.neuron.step.blueprint import StepBlueprint
from inf2serve.runners.neuron.supervisor import EVENT, CompileSupervisor, since

logger = logging.getLogger(__name__)

JOB = "job.pickle"
PROGRESS_INTERVAL_S = 20
LAST_WORDS_S = 5
"""How long to wait for the rest of the output once the process has ended."""


def library(blueprint: Blueprint) -> ModuleType:
    """The module that compiles and loads this blueprint's graphs through AWS's library."""
    name = "nxdi.application" if blueprint.neuron_library == "nxdi" else "tnx"
    if isinstance(blueprint, StepBlueprint):
        name = "nxdi.steps"
    return importlib.import_module(f"{__package__}.{name}")


def num_compilers(blueprint: Blueprint) -> int:
    """How many graphs this host can compile at once."""
    free = host.within_container(psutil.virtual_memory().available)
    room = memory.room_for_compilers(*blueprint.residents, free_bytes=free)
    return max(1, min(room, os.cpu_count() or 1, blueprint.num_graphs))


def compile_graphs(checkpoint: Checkpoint, blueprint: Blueprint, folder: Path) -> None:
    """Fill `folder` with the graphs, or raise a CompileError.

    The folder's parent takes the log, and keeps each finished graph for any later try.
    """
    at_once, began = num_compilers(blueprint), time.monotonic()
    try:
        _try_to_compile(checkpoint, blueprint, folder, at_once)
    except failures.CompileError as error:
        if error.kind != "host memory" or at_once == 1:
            raise
        logger.warning("The host ran out of memory, so the rest will compile one at a time")
        _try_to_compile(checkpoint, blueprint, folder, 1)
    logger.info("Compiled all graphs in %s", since(began))


class CompileProgress:
    """Follows the compiling process's output, copies it to `log`, and reports each graph."""

    def __init__(self, log: Path, num_graphs: int) -> None:
        self._log, self._num_graphs, self._began = log, num_graphs, time.monotonic()
        self._num_done = 0
        self._running: set[str] = set()
        self.lines: list[str] = []
        self.failed: str | None = None

    def follow(self, output: Iterable[str]) -> None:
        for line in output:
            # On a full disk the log is lost, but the line that says so is not.
            with suppress(OSError), self._log.open("a", encoding="utf-8") as log:
                log.write(line)
            if event := EVENT.search(line):
                self._record(*event.groups())
            else:
                self.lines.append(line)

    def report(self) -> None:
        doing = "; ".join(sorted(self._running)) or ("saving" if self._num_done else "tracing")
        done = f"{self._num_done} of {self._num_graphs} graphs done"
        logger.info("Still compiling after %s, with %s: %s", since(self._began), done, doing)

    def _record(self, event: str, name: str, took: str) -> None:
        if event == "started":
            self._running.add(name)
            return
        self._running.discard(name)
        if event == "failed":
            self.failed = self.failed or name
            return
        self._num_done += 1
        how = f"compiled in {took}" if event == "compiled" else "kept from an earlier try"
        logger.info("Graph %d of %d (%s) %s", self._num_done, self._num_graphs, name, how)


def _try_to_compile(
    checkpoint: Checkpoint, blueprint: Blueprint, folder: Path, at_once: int
) -> None:
    log, count = folder.parent / "compile.log", blueprint.num_graphs
    log.unlink(missing_ok=True)
    logger.info("Compiling %d graphs, %d at a time; the compiler's log is %s", count, at_once, log)
    progress = CompileProgress(log, count)
    command = [sys.executable, "-u", "-c", f"import {__name__} as compiler; compiler.main()"]
    with _workplace(folder.parent) as work:
        (work / JOB).write_bytes(pickle.dumps((checkpoint, blueprint, folder)))
        process = lifeline.start(
            command,
            os.environ | environment.for_compiler(blueprint, work, at_once),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            cwd=work,
        )
        if status := _watch(process, progress):
            raise failures.compile_error("".join(progress.lines), status, progress.failed, log)


def _watch(process: subprocess.Popen, progress: CompileProgress) -> int:
    """Report until the process ends, and return its status. None of its compilers are left."""
    assert process.stdin and process.stdout
    output = process.stdout

    def follow() -> None:
        with output:
            progress.follow(output)

    reader = threading.Thread(target=follow, daemon=True)
    try:
        with process.stdin:  # Closing this ends the whole process group: see `lifeline`.
            reader.start()
            while not _ends_within(process, PROGRESS_INTERVAL_S):
                progress.report()
    finally:
        status = process.wait()
    reader.join(LAST_WORDS_S)
    return status


def _ends_within(process: subprocess.Popen, seconds: float) -> bool:
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        return False
    return True


@contextmanager
def _workplace(scratch: Path) -> Iterator[Path]:
    """An empty folder for the compiler's own files. NxD puts its path in a command, unquoted."""
    work = scratch / "work"
    if _is_plain(str(work)):
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir()
        yield work  # After a failure it holds what AWS asks for in a bug report.
        return
    parent = next(filter(_is_plain, [tempfile.gettempdir(), "/tmp"]))
    with tempfile.TemporaryDirectory(
        None, "inf2serve-", parent, ignore_cleanup_errors=True
    ) as name:
        yield Path(name)


def _is_plain(path: str) -> bool:
    return shlex.quote(path) == path


def main() -> None:
    lifeline.end_with_parent()
    with suppress(OSError):  # If memory runs out, the kernel should kill this, and not a server.
        Path("/proc/self/oom_score_adj").write_text("1000")
    checkpoint, blueprint, folder = pickle.loads(Path(JOB).read_bytes())
    at_once = int(os.environ[environment.NUM_COMPILERS])
    patches.supervise_compiler(CompileSupervisor(folder.parent / "finished", at_once))
    library(blueprint).compile_graphs(checkpoint, blueprint, folder)
