"""Count the host's GPUs or cores, and claim a device for each rank of one worker."""

import logging
from itertools import islice

import psutil
import torch

from inf2serve.config import Settings
from inf2serve.errors import WORKER_COUNT, SetupError
from inf2serve.runners import locks

logger = logging.getLogger(__name__)

RANKS_ON_ANY_HOST = 8
"""CPU ranks can take turns on a core, so that a sharded config can be tested on a laptop."""


def claim(kind: str, settings: Settings, workers: int) -> list[torch.device]:
    """`kind` is cpu or cuda. A GPU stays with this process until it exits."""
    degree = settings.tp_degree or 1
    if kind == "cuda":
        found = torch.cuda.device_count()
        if degree <= found or settings.device == "cuda":
            return _claim_gpus(degree, workers, found)
        logger.warning(
            "Running on the CPU, as tp_degree is %d and this host has only %d GPU(s); "
            "lower tp_degree to use them",
            degree,
            found,
        )
    if degree > 1:
        _check_cores(degree, workers)
    return [torch.device("cpu")] * degree


def _check_cores(degree: int, workers: int) -> None:
    cores = psutil.cpu_count() or 1
    limit = max(cores, RANKS_ON_ANY_HOST)
    if degree * workers > limit:
        found = f"{cores} cores, which can carry {limit}"
        raise SetupError(_shortage("CPU ranks", degree, workers, found))
    if degree * workers > cores:
        logger.warning("%d ranks will take turns on %d cores", degree * workers, cores)


def _claim_gpus(degree: int, workers: int, found: int) -> list[torch.device]:
    if degree * workers > found:
        raise SetupError(_shortage("GPUs", degree, workers, f"only {found}"))
    free = list(islice(filter(_lock, range(found)), degree))
    if len(free) < degree:
        raise SetupError(
            f"tp_degree {degree} needs {degree} GPU(s), but other workers hold {found - len(free)} "
            f"of this host's {found}; stop another model or worker, or lower tp_degree"
        )
    return [torch.device("cuda", index) for index in free]


def _lock(index: int) -> bool:
    return locks.take(f"gpu-{torch.cuda.get_device_properties(index).uuid}")


def _shortage(things: str, degree: int, workers: int, found: str) -> str:
    keys = ["tp_degree"] * (degree > 1) + [WORKER_COUNT] * (workers > 1)
    return (
        f"{degree * workers} {things} are needed (tp_degree {degree} x {workers} worker(s)), but "
        f"this host has {found}; lower {' or '.join(keys)}, or use a larger machine"
    )
