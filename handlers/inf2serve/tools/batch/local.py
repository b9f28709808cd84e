"""Answer jobs in this process, with the service that the handler runs."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from inf2serve.errors import SetupError
from inf2serve.loading import load_service
from inf2serve.protocols.message import Message
from inf2serve.protocols.reply import JSON
from inf2serve.runners.base import DeviceLost
from inf2serve.tools.batch.job import BatchResult, Job, replied
from inf2serve.tools.subject import Subject
from inf2serve.torchserve import archive

JOBS_PER_SLOT = 3
"""While one job runs, the next ones are parsed and wait in the engine, so no slot idles."""


class LocalTarget:
    def __init__(self, model: str, config: Path | None) -> None:
        if archive.is_archive(Path(model).expanduser()):
            raise SetupError(
                f"{model} is an archive, which brings its own handler; "
                "start it with `inf2serve serve`, and give `batch` the URL"
            )
        self._name = archive.choose_name(model, None)
        self.name: str | None = self._name
        self._model, self._config = model, config
        self._lost: DeviceLost | None = None

    @contextmanager
    def started(self) -> Iterator[None]:
        subject = Subject.open(self._model, self._config)
        self._service = load_service(
            self._name,
            subject.checkpoint,
            subject.settings,
            lambda _: subject.load(),
            on_lost=self._note_loss,
            source=self._model,
        )
        gc.freeze()  # Else each full collection stops the engine to scan all that was imported.
        try:
            yield
        except DeviceLost as error:
            self._lost = error
            raise SetupError(str(error)) from None
        finally:
            gc.unfreeze()
            if not self._lost:  # Its last step may never return.
                self._service.stop()
                self._service.runner.close()

    def run(self, jobs: Iterator[Job], record: Callable[[BatchResult], None]) -> None:
        service = self._service
        places = JOBS_PER_SLOT * service.load().slots
        replies: dict[str, tuple[Job, bytearray]] = {}
        while True:
            for job in islice(jobs, places - len(replies)):
                replies[job.id] = job, bytearray()
                service.open(job.id, Message(job.body, {"content-type": JSON}, job.path))
            if not replies:
                return
            if self._lost:
                raise self._lost
            service.advance(1.0)
            for key, chunk in service.read().items():
                job, reply = replies[key]
                reply += chunk.body
                if chunk.is_last:
                    del replies[key]
                    record(replied(job, chunk.status, bytes(reply)))

    def _note_loss(self, error: DeviceLost) -> None:
        self._lost = error
