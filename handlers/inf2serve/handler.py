"""The TorchServe handler: check the devices, load the model, then serve step by step."""

import gc
import logging
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

from ts.context import Context

from inf2serve.checkpoint import Checkpoint
from inf2serve.config import ModelConfig, Settings, parse_config
from inf2serve.errors import CANNOT_START, SetupError
from inf2serve.loading import LONGEST_STEP_S, load_service
from inf2serve.runners.base import DeviceLost, Runner
from inf2serve.runners.choice import load_runner
from inf2serve.service import Service
from inf2serve.torchserve import patches, reports
from inf2serve.torchserve.framing import FrontEnd
from inf2serve.torchserve.metrics import Metrics

logger = logging.getLogger(__name__)


class BaseHandler:
    """TorchServe calls `initialize` once in each worker, and then `handle` over and over."""

    def initialize(self, context: Context) -> None:
        _quieten_logs()
        try:
            config = parse_config(context.model_yaml_config)
            service = self._start(config, context)
        except Exception as error:
            cause = str(error) if isinstance(error, SetupError) else repr(error)
            logger.error("%s%s", CANNOT_START, " ".join(cause.split()))
            raise
        service.api_key = os.environ.get("INF2SERVE_API_KEY", "").strip()
        patches.apply(context)
        self._front_end = FrontEnd(service, bool(config.continuousBatching))
        Metrics(service, context)
        reports.send_to_gateway(service)
        gc.freeze()  # Else each full collection stops every stream to scan all that was imported.

    def handle(self, rows: list[dict[str, Any]], context: Context) -> list[bytes]:
        try:
            return self._front_end.answer(rows, context)
        except DeviceLost as error:
            _restart(error)

    def load_runner(
        self, checkpoint: Checkpoint, settings: Settings, workers: int, archive: Path
    ) -> Runner:
        """Claim the devices and put the model on them. Override this to bring another runner."""
        return load_runner(checkpoint, settings, workers, archive)

    def _start(self, config: ModelConfig, context: Context) -> Service:
        archive = Path(context.system_properties["model_dir"])
        checkpoint = Checkpoint.from_archive(archive, config.settings)
        # Under `inf2serve serve` each copy of the model is a TorchServe of its own.
        workers = int(os.environ.get("INF2SERVE_WORKERS", config.minWorkers))
        service = load_service(
            context.model_name,
            checkpoint,
            config.settings.within(archive),
            lambda settings: self.load_runner(checkpoint, settings, workers, archive),
            on_lost=_restart,
            # On 0.11 `responseTimeout` has to cover a compilation, which is too long for a step.
            step_limit_s=min(config.responseTimeout or LONGEST_STEP_S, LONGEST_STEP_S),
            source=os.environ.get("INF2SERVE_MODEL_SOURCE", ""),
        )
        could_join = config.minWorkers == 1 and not config.continuousBatching
        if could_join or context.system_properties["batch_size"] < service.load().slots:
            logger.warning(
                "Requests will wait for each other, and some slots stay idle. Add "
                "continuousBatching: true and batchSize: %d to model-config.yaml, "
                "or make the archive with inf2serve build",
                config.settings.front_end_batch_size,
            )
        return service


def _restart(error: DeviceLost) -> NoReturn:
    """The front end then breaks off every open reply, and starts a new worker."""
    logger.error("%s; restarting the worker", error)
    sys.stdout.flush()
    os._exit(1)


def _quieten_logs() -> None:
    """TorchServe's worker logs every call at INFO, the level at which its metrics travel too."""
    logging.getLogger().setLevel(logging.WARNING)
    for name in ("inf2serve", "ts.metrics.caching_metric"):
        logging.getLogger(name).setLevel(logging.INFO)
