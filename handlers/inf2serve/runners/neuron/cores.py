"""Count the host's NeuronCores, and claim exactly as many as one worker needs."""

import json
import logging
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from inf2serve.errors import WORKER_COUNT, SetupError
from inf2serve.runners import locks
from inf2serve.runners.neuron import environment
from inf2serve.runners.neuron.instances import CORES_PER_CHIP

logger = logging.getLogger(__name__)

VISIBLE = "NEURON_RT_VISIBLE_CORES"
DEVICES = Path("/dev")
TOOLS_FOLDER = "/opt/aws/neuron/bin"


class Chip(NamedTuple):
    cores: int
    holders: tuple[int, ...] | None
    """Other processes on this chip, each holding at least one of its cores. None if unknown."""


class Inventory(NamedTuple):
    """Advice only: it races with other workers, and misses those in other containers."""

    chips: tuple[Chip, ...]

    @property
    def total(self) -> int:
        return sum(chip.cores for chip in self.chips)

    @property
    def holders(self) -> list[int]:
        return sorted({pid for chip in self.chips for pid in chip.holders or ()})

    @property
    def free(self) -> tuple[int, int]:
        """The least and the most cores that can be free."""
        least = sum(chip.cores for chip in self.chips if chip.holders == ())
        return least, sum(max(0, chip.cores - len(chip.holders or ())) for chip in self.chips)

    def __str__(self) -> str:
        if not self.chips:
            return "no Neuron device was found, by neuron-ls or as /dev/neuron*"
        least, most = self.free
        free = least if least == most else f"between {least} and {most}"
        text = f"this host has {self.total} NeuronCores, of which {free} seem free"
        if self.holders:
            text += f" (the rest are held by process {', '.join(map(str, self.holders))})"
        return text


def take_inventory() -> Inventory:
    """Ask neuron-ls, which claims nothing. Without it, the device files still give the total."""
    path = os.pathsep.join([*os.get_exec_path(), TOOLS_FOLDER])
    if tool := shutil.which("neuron-ls", path=path):
        try:
            listing = subprocess.run(
                [tool, "--json-output"], capture_output=True, check=True, timeout=30
            )
            return Inventory(tuple(map(_read_chip, json.loads(listing.stdout))))
        except (OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError) as error:
            logger.warning("neuron-ls gave no list of devices: %s", error)
    return Inventory(tuple(Chip(CORES_PER_CHIP, None) for _ in _device_numbers()))


def _device_numbers() -> list[int]:
    """The chips that this process can open, by the host's numbers even in a container."""
    names = (re.fullmatch(r"neuron(\d+)", path.name) for path in DEVICES.glob("neuron*"))
    return sorted(int(name[1]) for name in names if name)


def _read_chip(entry: dict) -> Chip:
    cores = int(entry["nc_count"])
    pids = {process["pid"] for process in entry.get("neuron_processes") or ()}
    return Chip(cores, tuple(pids - {os.getpid()}))


def visible_cores() -> range | None:
    """The cores to which the operator has confined this process, if any."""
    if not (text := os.environ.get(VISIBLE, "").strip()):
        return None
    parts = [re.fullmatch(r"\s*(\d{1,4})(?:-(\d{1,4}))?\s*", part) for part in text.split(",")]
    spans = [range(int(p[1]), int(p[2] or p[1]) + 1) if p else range(0) for p in parts]
    ids = [core for span in spans for core in span]
    if not all(spans) or ids != list(range(ids[0], ids[-1] + 1)):
        raise SetupError(f"{VISIBLE} is {text!r}, but must be one ascending run of cores, like 0-3")
    return range(ids[0], ids[-1] + 1)


def check_room(degree: int, workers: int, inventory: Inventory) -> None:
    """Refuse what this host could not give even if it were idle."""
    needed, visible = degree * workers, visible_cores()
    need = f"{needed} NeuronCores are needed (tp_degree {degree} x {workers} worker(s))"
    lower = "lower tp_degree" + (f" or {WORKER_COUNT}" if workers > 1 else "")
    if inventory.chips and needed > inventory.total:
        raise SetupError(
            f"{need}, but this host has only {inventory.total}; {lower}, or use a larger instance"
        )
    if visible and needed > len(visible):
        raise SetupError(f"{need}, but {VISIBLE} allows only {len(visible)}; {lower}, or widen it")
    # A container with /dev/neuron1 alone is given the host's numbers for its cores, 2 and 3.
    on_host = [n * CORES_PER_CHIP + i for n in _device_numbers() for i in range(CORES_PER_CHIP)]
    if visible and inventory.chips and visible.stop > inventory.total:
        known = on_host or list(range(inventory.total))
        if absent := [core for core in visible if core not in known]:
            raise SetupError(
                f"{VISIBLE} names core {absent[0]}, but the devices here have only cores "
                f"{', '.join(map(str, known))}; correct it"
            )


def claim(degree: int, workers: int) -> None:
    """Start the Neuron runtime on `degree` cores, which this process then holds until it exits.

    The runtime reads its environment once, so this comes before any other use of AWS's packages.
    """
    check_room(degree, workers, take_inventory())
    visible = visible_cores()
    if visible is None:
        os.environ["NEURON_RT_NUM_CORES"] = str(degree)
    elif len(visible) > degree:
        first = _reserve(visible, degree)
        os.environ[VISIBLE] = f"{first}-{first + degree - 1}" if degree > 1 else str(first)

    os.environ["PATH"] = environment.search_path()
    try:
        from torch_neuronx.xla_impl.data_parallel import device_count
    except Exception as error:  # It loads native libraries and runs programs as it is imported.
        raise SetupError(
            f"torch-neuronx is installed but cannot be imported ({error!r}); check "
            "aws-neuronx-runtime-lib and the other pins in docs/install.md"
        ) from error
    try:
        count = device_count()
    except RuntimeError as error:
        said = str(error).strip().partition("\n")[0]
        raise SetupError(_shortage(degree, f"the runtime refused them ({said})")) from error
    if count < degree:
        raise SetupError(_shortage(degree, f"the runtime gave this process {count}"))
    logger.info("Claimed %d NeuronCore(s)", degree)


def _reserve(visible: range, degree: int) -> int:
    """The first core of a share of `visible` that no other worker has taken.

    The runtime would take every visible core, and gets only one try, so workers agree beforehand.
    """
    for first in range(visible.start, visible.stop - degree + 1, degree):
        if locks.take("cores", first, degree):
            return first
    raise SetupError(
        f"tp_degree {degree} needs {degree} NeuronCore(s), but other workers leave no such run "
        f"free among the {len(visible)} in {VISIBLE}; stop a model, lower tp_degree, or widen it"
    )


def _shortage(degree: int, outcome: str) -> str:
    inventory = take_inventory()
    fix = "Other processes hold the cores: stop another model or worker, or lower tp_degree"
    if not inventory.chips:
        fix = "Check the aws-neuronx-dkms driver and a container's --device, or lower tp_degree"
    elif not inventory.holders:
        fix = "Look for their holder in other containers, check the driver, or lower tp_degree"
    return f"tp_degree {degree} needs {degree} NeuronCore(s), but {outcome}; {inventory}. {fix}"
