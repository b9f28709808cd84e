"""Tie a child process, and all that it starts, to its parent's life.

The parent writes nothing to the child's standard input. That pipe closes when the parent has
finished with the child, or dies in any way.
"""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


def start(command: Sequence[str], env: Mapping[str, str], **options: Any) -> subprocess.Popen:
    """Run a Python that imports what this one does, and that has to call `end_with_parent`."""
    modules = os.pathsep.join(str(Path(place).absolute()) for place in sys.path)
    env = {**env, "PYTHONPATH": modules}
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, env=env, start_new_session=True, **options
    )


def end_with_parent() -> None:
    """A thread could not watch while native code holds the interpreter, or once we are killed."""
    subprocess.Popen(["/bin/sh", "-c", "read _; kill -s KILL 0"], stdout=subprocess.DEVNULL)
