"""From a checkpoint to a runner: check, claim cores, find or compile the graphs, and load."""

import logging
import math
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from inf2serve.checkpoint import Checkpoint
from inf2serve.config import Settings
from inf2serve.errors import WORKER_COUNT, SetupError
from inf2serve.runners import host
from inf2serve.runners.neuron import (
    compiler,
    cores,
    environment,
    failures,
    fallback,
    memory,
    rules,
    sdk,
)
from inf2serve.runners.neuron.blueprint import Blueprint
from inf2serve.runners.neuron.companions import ALONE, Companions
from inf2serve.runners.neuron.fallback import Watchdog
from inf2serve.runners.neuron.graph_store import SHIPPED_FOLDER, GraphStore
from inf2serve.runners.neuron.instances import GIB, INSTANCES
from inf2serve.runners.neuron.refusals import graph_kinds
from inf2serve.runners.neuron.step.blueprint import StepBlueprint

if TYPE_CHECKING:
    from inf2serve.runners.base import Runner

logger = logging.getLogger(__name__)


def load(
    checkpoint: Checkpoint, settings: Settings, workers: int = 1, archive: Path | None = None
) -> "Runner":
    """Load one of `workers` copies. The cores are claimed before any weights are read."""
    beside, store = Companions.open(checkpoint, settings), GraphStore(settings, archive)
    blueprint = _plan(checkpoint, settings, beside)

    def start(chosen: Blueprint, watchdog: Watchdog = nullcontext) -> "Runner":
        environment.prepare_runtime(chosen)
        cores.claim(chosen.tp_degree, workers)
        check_host_memory(chosen, workers)
        runner = _load_one(checkpoint, chosen, store, settings, beside, watchdog)
        if chosen.draft and beside.draft:
            draft = _load_one(beside.draft, chosen.draft, store, settings, ALONE, watchdog)
            runner.draft_runner = draft
        return runner

    if not (stock := rules.stock_fallback(blueprint, settings)):
        return start(blueprint)
    if store.is_shipped(stock) and not store.is_shipped(blueprint):
        logger.info("Using the stock graphs, since the archive has no others for these settings")
        return start(stock)
    note = store.failure_note(blueprint)
    if not fallback.has_failed(note):
        watchdog = partial(fallback.ending_a_hang, note)
        if runner := fallback.attempt(note, partial(start, blueprint, watchdog)):
            return runner
        if stock.tp_degree != blueprint.tp_degree:  # A process can claim cores only once.
            raise SetupError(
                f"The step graphs failed, and the stock graphs need tp_degree {stock.tp_degree}; "
                "start again to use those"
            )
    return start(stock)


def compile_model(checkpoint: Checkpoint, settings: Settings) -> Path:
    """Fill the compile cache, and give the folder of the graphs that a server would try first."""
    return next(iter(compile_for_archive(checkpoint, settings).values()))


def compile_for_archive(checkpoint: Checkpoint, settings: Settings) -> dict[str, Path]:
    """Compile whatever a server could need and the cache lacks, with no device.

    The result has each folder of graphs, best first, by the name that an archive gives it.
    """
    settings = checkpoint.fit(settings)
    beside, store = Companions.open(checkpoint, settings), GraphStore(settings)
    blueprint = _plan(checkpoint, settings, beside)

    def folders() -> dict[str, Path]:
        found = {SHIPPED_FOLDER: store.find(checkpoint, blueprint)}
        if blueprint.draft and beside.draft:
            found[f"{SHIPPED_FOLDER}-draft"] = store.find(beside.draft, blueprint.draft)
        return found

    if not (stock := rules.stock_fallback(blueprint, settings)):
        return folders()
    # Only a device can tell whether the step graphs work, so the stock graphs go along.
    note = store.failure_note(blueprint)
    found = {} if fallback.has_failed(note) else fallback.attempt(note, folders) or {}
    return found | {f"{SHIPPED_FOLDER}-stock": store.find(checkpoint, stock)}


def _load_one(
    checkpoint: Checkpoint,
    blueprint: Blueprint,
    store: GraphStore,
    settings: Settings,
    beside: Companions,
    watchdog: Watchdog,
) -> "Runner":
    from inf2serve.runners.neuron.step.load import load_steps

    graphs = store.find(checkpoint, blueprint)
    try:
        if isinstance(blueprint, StepBlueprint):
            return load_steps(checkpoint, blueprint, graphs, settings, beside.adapters, watchdog)
        return compiler.library(blueprint).load(checkpoint, blueprint, graphs, settings.max_length)
    except SetupError:
        raise
    except Exception as error:  # The libraries' errors share no base class.
        raise failures.load_error(error, blueprint.neuron_library, graphs) from error


def _plan(checkpoint: Checkpoint, settings: Settings, beside: Companions) -> Blueprint:
    library, model = sdk.choose_library(settings.neuron_library), checkpoint.architecture
    blueprint = rules.make_blueprint(model, settings, library, beside)
    logger.info("%s on %s: %s", model.family, library, blueprint)
    if "step" in graph_kinds(model, settings, library) and not isinstance(blueprint, StepBlueprint):
        logger.warning(
            "The faster step graphs would not fit in the cores' memory. "
            "Raise tp_degree, or lower batch_size or max_length, to get them"
        )
    if blueprint.core_memory.is_roomy:
        logger.info("Each NeuronCore will need %s", blueprint.core_memory)
    else:
        logger.warning(
            "Each NeuronCore will need %s, so the graphs may not load. "
            "`inf2serve plan` shows what would leave more room",
            blueprint.core_memory,
        )
    return blueprint


def check_host_memory(blueprint: Blueprint, workers: int) -> None:
    """Otherwise the kernel kills the worker after the compile, without a word, on every try."""
    needed = memory.host_bytes(*blueprint.residents, workers=workers)
    on_host = psutil.virtual_memory().total + psutil.swap_memory().total
    room = host.within_container(on_host)
    if needed <= room:
        return
    fixes = ["raise the container's memory limit"] if room < on_host else []
    if needed > on_host:
        larger = [each.name for each in INSTANCES if each.usable_host_bytes >= needed]
        fixes += [f"add {math.ceil((needed - on_host) / GIB)} GiB of swap"]
        fixes[-1] += f" or use an {larger[0]}" if larger else ""
    fewer = f", or lower {WORKER_COUNT}" if memory.host_bytes(*blueprint.residents) <= room else ""
    raise SetupError(
        f"{blueprint.neuron_library} needs {needed / GIB:.1f} GiB of host memory to load this "
        f"model in {workers} worker(s), with TorchServe and the runtime, but there is "
        f"{room / GIB:.1f} GiB with swap; {', and '.join(fixes)}{fewer}"
    )
