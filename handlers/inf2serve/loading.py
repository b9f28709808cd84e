"""From a checkpoint to a service that has answered once, for the handler and for `batch`."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

from inf2serve.checkpoint import Checkpoint
from inf2serve.config import Settings
from inf2serve.engine.tokenizer import Tokenizer
from inf2serve.protocols.generation import GenerationConfig
from inf2serve.protocols.model import Model
from inf2serve.runners.base import DeviceLost, Runner
from inf2serve.service import Service

logger = logging.getLogger(__name__)

LONGEST_STEP_S = 600


def load_service(
    name: str,
    checkpoint: Checkpoint,
    settings: Settings,
    load_runner: Callable[[Settings], Runner],
    on_lost: Callable[[DeviceLost], None],
    step_limit_s: float = LONGEST_STEP_S,
    source: str = "",
) -> Service:
    """`load_runner` may compile for an hour, so whatever else can be refused comes before it."""
    began, settings = time.monotonic(), checkpoint.fit(settings)
    template = Path(settings.chat_template) if settings.chat_template else None
    tokenizer = Tokenizer(checkpoint, template)
    GenerationConfig.read(checkpoint.generation)

    runner = load_runner(settings)
    runner.watch(on_lost)
    abilities, placement = runner.abilities, runner.placement
    model = Model(name, tokenizer, abilities, settings, checkpoint.generation, source)
    service = Service(model, runner, step_limit_s)
    service.warm_up()
    logger.info(
        "Loaded in %.1f s: %s (%s), tp_degree %d, %s, %d slots of %d tokens",
        time.monotonic() - began,
        placement.device,
        placement.backend,
        placement.tp_degree,
        placement.amp,
        abilities.num_slots,
        abilities.max_length,
    )
    return service
