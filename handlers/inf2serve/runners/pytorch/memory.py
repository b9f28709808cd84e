"""Refuse a model that cannot fit, before its weights are read."""

import torch

from inf2serve.checkpoint import Architecture
from inf2serve.config import Settings
from inf2serve.errors import WORKER_COUNT, SetupError
from inf2serve.runners.host import total_memory
from inf2serve.runners.pytorch.operators import Operators
from inf2serve.runners.pytorch.shard import Shard


def memory_limit(device: torch.device) -> int:
    """The bytes free on a GPU, or all that this host or container has."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return total_memory()


def check_memory(
    architecture: Architecture,
    settings: Settings,
    ops: Operators,
    shard: Shard,
    workers: int,
    adapter_bytes: int,
) -> None:
    # Every worker's ranks share the host's memory, but each rank has a GPU to itself.
    copies = workers if ops.device.type == "cpu" else 1 / shard.size
    weights = copies * architecture.num_parameters * (1 if ops.int8 else ops.dtype.itemsize)
    weights += copies * adapter_bytes
    tokens = settings.batch_size * settings.max_length
    cache = copies * tokens * architecture.kv_values_per_token * ops.dtype.itemsize
    limit = memory_limit(ops.device)
    if weights + cache <= limit:
        return
    fixes = ["lower batch_size or max_length"] if weights < limit else []
    fixes += [f"lower {WORKER_COUNT}"] * (copies > 1)
    fixes += ["set amp: bf16"] * (ops.dtype.itemsize > 2)
    fixes += ["set quantize: int8"] * (not ops.int8)
    raise SetupError(
        f"The weights need {weights / 1e9:.1f} GB and the KV cache {cache / 1e9:.1f} GB, but "
        f"{ops.device} has {limit / 1e9:.1f} GB; {', or '.join([*fixes, 'use a larger machine'])}"
    )
