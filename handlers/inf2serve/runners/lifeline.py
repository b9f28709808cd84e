"""Tie a child process, and all that it starts, to its parent's life.

The parent starts it with `stdin=PIPE` and `start_new_session=True`, and writes nothing. The pipe
then closes when the parent has finished with the child, or dies in any way.
"""

import subprocess


def end_with_parent() -> None:
    """A thread could not watch while native code holds the interpreter, or once we are killed."""
    subprocess.Popen(["/bin/sh", "-c", "read _; kill -s KILL 0"], stdout=subprocess.DEVNULL)
