# mypy: allow-untyped-defs
"""Device functions that the kernels share: masked loads, the table's gather, dropout and LoRA's expansion."""

import triton
import triton.language as tl

from m2a_kernels import dropout

COLUMN_STEP = tl.constexpr(dropout.COLUMN_STEP)
MIX_FIRST = tl.constexpr(dropout.MIX_FIRST)
MIX_SECOND = tl.constexpr(dropout.MIX_SECOND)


@triton.jit
def decoded(count):
    """Undo `operands.varying`."""
    return (count - 3) >> 1


@triton.jit
def load_block(matrix, rows, columns):
    """Return matrix[rows, columns], with zeros past its edges."""
    offsets = rows[:, None] * matrix.row_stride + columns[None, :] * matrix.column_stride
    return tl.load(matrix.data + offsets, (rows < matrix.rows)[:, None] & (columns < matrix.columns)[None, :], 0.0)


@triton.jit
def table_row(term, sample):
    """Return the sample's row of the table, or −1 if it has none. An id outside the table counts as none."""
    row = tl.load(term.ids.data + decoded(term.ids.skip) + sample)
    return tl.where((row >= 0) & (row < decoded(term.table_rows)), row, -1)


@triton.jit
def gather_block(d, row, rows, columns):
    """Return d[row][rows, columns], with zeros past its edges and for row −1."""
    offsets = rows[:, None] * d.row_stride + columns[None, :] * d.column_stride
    mask = (rows < d.rows)[:, None] & (columns < d.columns)[None, :] & (row >= 0)
    return tl.load(d.data + row * (d.rows * d.columns) + offsets, mask, 0.0)


@triton.jit
def accumulate(total, left, right, PRECISION: tl.constexpr):
    """Return total + left · right, for one step of a sum over a whole width.

    In float32 a product is a chain of multiply-adds, and one chain over 14,336 terms errs by 2e-6. So each step is
    summed apart, and subtracted, because the compiler would fold an addition back into the chain.
    """
    if left.dtype == tl.float32 and PRECISION == "ieee":
        total -= tl.dot(-left, right, input_precision=PRECISION)
    else:
        total = tl.dot(left, right, total, input_precision=PRECISION)
    return total


@triton.jit
def _mix(value):
    value = (value ^ (value >> 16)) * MIX_FIRST
    value = (value ^ (value >> 15)) * MIX_SECOND
    return value ^ (value >> 15)


@triton.jit
def keep_mask(seeds, dropout, token, column):
    """Return `m2a_kernels.dropout.keep_mask` at `token` and `column`, which broadcast against each other."""
    seed = tl.load(seeds + dropout.seed_index)
    key = _mix(_mix(token.to(tl.uint32) ^ seed.to(tl.uint32)) + (seed >> 32).to(tl.uint32))
    return (_mix(key + column.to(tl.uint32) * COLUMN_STEP) >> 8).to(tl.int32) >= decoded(dropout.threshold)


@triton.jit
def expand(total, term, seeds, sample, first, count, column, live, STEP: tl.constexpr, PRECISION: tl.constexpr):
    """Add an `Expansion` of `count` tokens from `first` to `total`, which is [columns, tokens]."""
    token = tl.arange(0, total.shape[1])
    applies = True
    if term.gate is not None:
        applies = tl.load(term.gate.data + decoded(term.gate.skip) + sample) != 0
    if applies:
        product = total if term.dropout is None else tl.zeros_like(total)
        for start in range(0, term.factor.columns, STEP):
            rank = start + tl.arange(0, STEP)
            hidden = tl.load(
                term.thin.data
                + first * term.thin.stride
                + term.thin.offset
                + (token[None, :] * term.thin.stride + rank[:, None]),
                (token < count)[None, :] & (rank < term.factor.columns)[:, None],
                0.0,
            )
            b = tl.load(
                term.factor.data
                + (column[:, None] * term.factor.row_stride + rank[None, :] * term.factor.column_stride),
                live[:, None] & (rank < term.factor.columns)[None, :],
                0.0,
            )
            product = tl.dot(b.to(hidden.dtype), hidden, product, input_precision=PRECISION)
        if term.dropout is None:
            total = product
        else:
            total += tl.where(keep_mask(seeds, term.dropout, first + token[None, :], column[:, None]), product, 0.0)
    return total


@triton.jit
def store_output(output, total, first, count, column, live, WIDTH: tl.constexpr):
    """Add an `Output`'s bias and start to `total`, which is [columns, tokens], and store it."""
    token = tl.arange(0, total.shape[1])[None, :]
    offsets = token * WIDTH + column[:, None]
    mask = (token < count) & live[:, None]
    if output.bias is not None:
        total += tl.load(output.bias + column, live, 0.0).to(tl.float32)[:, None]
    if output.start is not None:
        total += tl.load(output.start + first * WIDTH + offsets, mask, 0.0).to(tl.float32)
    tl.store(output.y + first * WIDTH + offsets, total.to(output.y.dtype.element_ty), mask)
