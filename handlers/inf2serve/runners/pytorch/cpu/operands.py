"""Turn tensors into the addresses that kernels take. A kernel checks nothing, so this does."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from inf2serve.runners.pytorch.batch import Batch
from inf2serve.runners.pytorch.cpu.rows import Rows
from inf2serve.runners.pytorch.cpu.vectors import ACTIVATION_KINDS, BF16, F16, F32, INT8, INT16

DTYPES = {
    F32: torch.float32,
    BF16: torch.bfloat16,
    F16: torch.float16,
    INT8: torch.int8,
    INT16: torch.int16,
}
KINDS = {dtype: kind for kind, dtype in DTYPES.items()}
ACTIVATION_DTYPES = tuple(DTYPES[kind] for kind in ACTIVATION_KINDS)
ABSENT = Rows(0, F32, 0)

Bounds = Mapping[str, int]
"""The fields of a `Batch` that some kernels use as indices, and what each must stay below."""


def check(tensor: Tensor, shape: Sequence[int], *dtypes: torch.dtype) -> None:
    """Refuse a tensor that is not contiguous on the CPU, in this shape and one of these dtypes."""
    is_contiguous = tensor.is_cpu and tensor.is_contiguous()
    if not (is_contiguous and tensor.shape == tuple(shape) and tensor.dtype in dtypes):
        raise ValueError(
            f"A kernel needs a contiguous {list(shape)} of {' or '.join(map(str, dtypes))} on "
            f"the CPU, and got a {'' if is_contiguous else 'strided or remote '}"
            f"{list(tensor.shape)} of {tensor.dtype}"
        )


def rows(tensor: Tensor | None, shape: Sequence[int], *dtypes: torch.dtype, dims: int = 1) -> Rows:
    """A checked tensor, as rows that are indexed by its first `dims` dimensions."""
    if tensor is None:
        return ABSENT
    check(tensor, shape, *dtypes)
    return Rows(tensor.data_ptr(), KINDS[tensor.dtype], math.prod(shape[dims:]))


def check_indices(name: str, indices: Tensor, count: int, bound: int) -> None:
    check(indices, [count], torch.int64)
    # A step has few indices, and its weights have just pushed NumPy's code out of the caches.
    for index in indices.tolist():
        if not 0 <= index < bound:
            raise ValueError(f"{name} must be from 0 to {bound - 1}, and one is {index}")


def check_batch(batch: Batch, count: int, bounds: Bounds) -> None:
    for field, bound in bounds.items():
        check_indices(field, getattr(batch, field), count, bound)
    if "slots" in bounds:  # Attention takes a slot's neighbouring tokens together.
        tokens = zip(batch.slots.tolist(), batch.positions.tolist(), strict=True)
        for (slot, position), (next_slot, next_position) in pairwise(tokens):
            if slot == next_slot and next_position != position + 1:
                raise ValueError("A slot's neighbouring tokens must have consecutive positions")
