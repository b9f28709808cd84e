"""The kernels of the layers around attention.

A call does one task, and tasks run side by side. It gets the addresses of its operands, which are
the tuple above it, and of the `Step`.
"""

import math
from typing import NamedTuple

import numpy as np

from inf2serve.runners.pytorch.cpu.fixed import Remainders
from inf2serve.runners.pytorch.cpu.native import at, decode
from inf2serve.runners.pytorch.cpu.processor import PANEL, TILE_ROWS
from inf2serve.runners.pytorch.cpu.rows import (
    Packed,
    Rows,
    Step,
    add_to,
    copy_scaled,
    floats,
    offset,
    part,
    row,
    stride,
    sum_of_squares,
)
from inf2serve.runners.pytorch.cpu.tile import Panel, multiply
from inf2serve.runners.pytorch.cpu.vectors import (
    F32,
    LANES,
    MemoryRow,
    Vector,
    at_least,
    exp,
    inline,
    load,
    repeat,
    store,
    total,
)

ACTIVATIONS = ("relu", "silu", "gelu")


@inline
def tiles_of(step: Step, block: int) -> range:
    """The tiles of tokens that make up one block of them."""
    tiles = (step.num_tokens + TILE_ROWS - 1) // TILE_ROWS
    return range(tiles * block // step.num_blocks, tiles * (block + 1) // step.num_blocks)


@inline
def tile_of(step: Step, tile: int) -> tuple[int, int]:
    """A tile's first token, and how many it has. All tiles have nearly the same number."""
    tiles = (step.num_tokens + TILE_ROWS - 1) // TILE_ROWS
    first = step.num_tokens * tile // tiles
    return first, step.num_tokens * (tile + 1) // tiles - first


@inline
def panel_of(weights: Packed, index: int) -> Panel:
    address, gap = row(weights.panels, index).address, weights.num_panels * stride(weights.panels)
    scale, bias = weights.scales + 4 * PANEL * index, weights.biases + 4 * PANEL * index
    return Panel(weights.product, address, weights.inputs, gap, scale, bias)


class Linear(NamedTuple):
    """A task is one panel of outputs, for one block of tokens."""

    x: Rows
    remainders: Remainders
    """In fixed point, what rounding left of `x`."""
    weights: Packed
    zeros: int
    out: Rows


def linear(operands: int, task: int, context: int) -> None:
    op, step = decode(operands, Linear), decode(context, Step)
    block, index = divmod(task, op.weights.num_panels)
    panel, panel_bytes = panel_of(op.weights, index), stride(op.weights.panels)
    width, scratch = min(PANEL, op.out.width - index * PANEL), Rows(step.scratch, F32, PANEL)
    tiles = tiles_of(step, block)
    # A few tokens only wait for memory, and the hardware's own prefetching serves them best.
    prefetches = 2 * step.num_tokens > TILE_ROWS
    for tile in tiles:
        first, count = tile_of(step, tile)
        out = Rows(offset(row(op.out, first), index * PANEL), F32, op.out.width)
        # The tiles fetch the next panel between them.
        ahead = panel.address + panel_bytes + panel_bytes * (tile - tiles.start) // len(tiles)
        target = out if width == PANEL else scratch
        multiply(row(op.x, first), count, panel, target, ahead * prefetches, len(tiles))
        if width < PANEL:
            for token in range(count):
                copy_scaled(floats(scratch, token), 1.0, part(floats(out, token), 0, width))
    if op.remainders.flags and sum_of_squares(MemoryRow(op.remainders.flags, F32, step.num_tokens)):
        _add_remainders(op, step, block, index)


@inline
def _add_remainders(op: Linear, step: Step, block: int, index: int) -> None:
    product, address, inputs, gap, scale, _ = panel_of(op.weights, index)
    unbiased = Panel(product, address, inputs, gap, scale, op.zeros)
    width, scratch = min(PANEL, op.out.width - index * PANEL), Rows(step.scratch, F32, PANEL)
    for tile in tiles_of(step, block):
        first, count = tile_of(step, tile)
        for token in range(first, first + count):
            if at(op.remainders.flags, np.float32)[token]:
                multiply(row(op.remainders.rows, token), 1, unbiased, scratch, 0, 1)
                add_to(floats(scratch, 0), part(floats(op.out, token), index * PANEL, width))


class Convert(NamedTuple):
    """A task is one token."""

    x: Rows
    out: Rows


def convert(operands: int, token: int, context: int) -> None:
    op = decode(operands, Convert)
    copy_scaled(row(op.x, token), 1.0, row(op.out, token))


class AddNorm(NamedTuple):
    """A task is one token."""

    eps: float
    x: Rows
    residual: Rows
    weight: Rows
    bias: Rows
    out: Rows
    added: Rows


def add_norm(operands: int, token: int, context: int) -> None:
    op = decode(operands, AddNorm)
    x, residual, out = row(op.x, token), row(op.residual, token), row(op.out, token)
    added, width = floats(op.added, token), x.width
    weight, bias = MemoryRow(op.weight.address, F32, width), MemoryRow(op.bias.address, F32, width)
    sums = squares = repeat(0)
    for i in range(0, width, LANES):
        values = load(x, i, 0)
        if op.residual.address:
            values = values + load(residual, i, 0)
        store(added, i, values)
        sums = sums + values
    mean = total(sums) / width if bias.address else 0.0
    for i in range(0, width, LANES):
        values = load(added, i, mean) - mean
        squares = squares + values * values
    factor = 1 / math.sqrt(total(squares) / width + op.eps)
    for i in range(0, width, LANES):
        values = (load(added, i, 0) - mean) * factor * load(weight, i, 0)
        store(out, i, values + load(bias, i, 0) if bias.address else values)


class NormHeads(NamedTuple):
    """A task is one token."""

    eps: float
    qkv: Rows
    weights: Rows
    heads: int


def norm_heads(operands: int, token: int, context: int) -> None:
    op = decode(operands, NormHeads)
    dim = op.weights.width
    for head in range(op.heads):
        x, weight = part(floats(op.qkv, token), head * dim, dim), floats(op.weights, head)
        factor = 1 / math.sqrt(sum_of_squares(x) / dim + op.eps)
        for i in range(0, dim, LANES):
            store(x, i, load(x, i, 0) * factor * load(weight, i, 0))


class Activate(NamedTuple):
    """A task is one token. If `x` is wider than `out`, its right half is a factor."""

    x: Rows
    function: int
    out: Rows


def activate(operands: int, token: int, context: int) -> None:
    op = decode(operands, Activate)
    out = row(op.out, token)
    gate = MemoryRow(row(op.x, token).address, F32, out.width)
    up = part(gate, out.width, out.width)
    for i in range(0, out.width, LANES):
        x = load(gate, i, 0)
        if op.function == 0:
            x = at_least(x, 0)
        elif op.function == 1:
            x = x / (1 + exp(x * -1))
        else:
            x = _gelu(x)
        store(out, i, x * load(up, i, 0) if op.x.width > out.width else x)


@inline
def _gelu(x: Vector) -> Vector:
    """With the normal distribution's tail by Abramowitz and Stegun's 26.2.17, good to 1e-7."""
    size = at_least(x, x * -1)
    t = 1 / (1 + 0.2316419 * size)
    series = 0.31938153 + t * (
        -0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))
    )
    return at_least(x, 0) - size * t * series * exp(x * x * -0.5) * (2 * math.pi) ** -0.5
