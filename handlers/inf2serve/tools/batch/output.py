"""The output file. It is all that a later run needs in order to resume."""

import codecs
import fcntl
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from pydantic_core import from_json, to_json

from inf2serve.errors import SetupError
from inf2serve.tools.batch.job import ID_PREFIX

Record = dict[str, Any]

RECORD_START = b'{"id":"' + ID_PREFIX.encode()
SYNC_EVERY_S = 1.0
"""A kill loses no result that was written, and a power cut loses about this long."""


class OutputFile:
    """Locked against other runs until it is closed."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise SetupError(f"{path} must be a plain file, so that a run can resume from it")
        self._path = path.resolve()
        self._file = self._open_locked(self._path)
        self._synced_at = time.monotonic()

    def close(self) -> None:
        with self._file:
            self._sync()

    def resume(self, keep: Callable[[Record], None], is_own: Callable[[Record], bool]) -> None:
        """Pass each answer to `keep`, and then remove the failures and a torn last line.

        Nothing is changed if `keep` raises, if the file holds anything but results, or if none of
        them `is_own`.
        """
        end, has_failures, has_own, last_line = 0, False, False, b"\n"
        for line, record in self._read():
            end, last_line, has_own = self._file.tell(), line, has_own or is_own(record)
            if _is_answer(record):
                keep(record)
            else:
                has_failures = True
        if has_failures and not has_own:
            raise SetupError(
                f"{self._path} holds only failures of other requests; name another output file"
            )
        if has_failures:
            self._remove_failures()
            return
        self._file.truncate(end)
        if not last_line.endswith(b"\n"):
            self._file.write(b"\n")

    def write(self, record: Record) -> None:
        self._file.write(to_json(record) + b"\n")
        self._file.flush()
        if time.monotonic() - self._synced_at > SYNC_EVERY_S:
            self._sync()

    def _sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self._synced_at = time.monotonic()

    def _read(self) -> Iterator[tuple[bytes, Record]]:
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            if record := _parse(line):
                yield line, record
            elif line.strip() and not _is_torn(line):
                raise SetupError(
                    f"Line {number} of {self._path} is not a result of `inf2serve batch`; "
                    "name another output file, or remove the line"
                )

    def _remove_failures(self) -> None:
        """The file is replaced in one step, by a copy that is already locked."""
        copy_path = self._path.with_name(f".{self._path.name}.resuming")
        copy = self._open_locked(copy_path)
        try:
            shutil.copymode(self._path, copy_path)
            copy.truncate(0)
            answers = (line for line, record in self._read() if _is_answer(record))
            copy.writelines(line.rstrip() + b"\n" for line in answers)
            copy.flush()
            os.fsync(copy.fileno())
            copy_path.replace(self._path)
            self._file, copy = copy, self._file
        finally:
            copy_path.unlink(missing_ok=True)
            copy.close()

    def _open_locked(self, path: Path) -> BinaryIO:
        file = path.open("a+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Another run may have replaced the file between the opening and the lock.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file
        except BlockingIOError:
            pass
        file.close()
        raise SetupError(f"Another run is writing {self._path}; wait for it, or name another file")


def _parse(line: bytes) -> Record | None:
    try:
        record = from_json(line.removeprefix(codecs.BOM_UTF8), cache_strings=False)
    except ValueError:
        return None
    is_result = isinstance(record, dict) and record.keys() >= {"custom_id", "response", "error"}
    return record if is_result and str(record.get("id")).startswith(ID_PREFIX) else None


def _is_answer(record: Record) -> bool:
    return isinstance(record["response"], dict) and record["response"].get("status_code") == 200


def _is_torn(line: bytes) -> bool:
    """The start of a result with no end. After a power cut, zeros may stand for the rest."""
    start = line.rstrip(b"\0")[: len(RECORD_START)]
    return not line.endswith(b"\n") and RECORD_START.startswith(start)
