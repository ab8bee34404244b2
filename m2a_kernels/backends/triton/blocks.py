# mypy: allow-untyped-defs
"""Device functions that the kernels share: masked loads, the table's gather, gates and dropout."""

import triton
import triton.language as tl

from m2a_kernels import dropout

COLUMN_STEP = tl.constexpr(dropout.COLUMN_STEP)
MIX_FIRST = tl.constexpr(dropout.MIX_FIRST)
MIX_SECOND = tl.constexpr(dropout.MIX_SECOND)


@triton.jit
def below(block, SIZE: tl.constexpr):
    """Return block < SIZE. Where the blocks divide SIZE this is a constant, which costs a loop no registers."""
    return block < SIZE if SIZE % block.shape[0].value else tl.full(block.shape, True, tl.int1)


@triton.jit
def place(MATRIX: tl.constexpr, rows, columns):
    """Return the offsets of MATRIX[rows, columns], and which of them are neither past its edges nor its zeros."""
    within = below(rows, MATRIX.rows)[:, None] & below(columns, MATRIX.columns)[None, :]
    rows, columns = rows[:, None], columns[None, :]
    offsets = MATRIX.offset
    if MATRIX.inner > 1:
        within &= rows % MATRIX.inner == columns % MATRIX.inner
        offsets += rows % MATRIX.inner * MATRIX.copy_stride
        rows, columns = rows // MATRIX.inner, columns // MATRIX.inner
    if MATRIX.outer > 1:
        ROWS: tl.constexpr = MATRIX.rows // MATRIX.outer
        COLUMNS: tl.constexpr = MATRIX.columns // MATRIX.outer
        within &= rows // ROWS == columns // COLUMNS
        offsets += rows // ROWS * MATRIX.copy_stride
        rows, columns = rows % ROWS, columns % COLUMNS
    return offsets + rows * MATRIX.row_stride + columns * MATRIX.column_stride, within


@triton.jit
def load_block(args, MATRIX: tl.constexpr, rows, columns):
    """Return MATRIX[rows, columns], with zeros past its edges. Each index is an aligned block that starts within."""
    offsets, within = place(MATRIX, rows, columns)
    return tl.load(args.memory[MATRIX.slot] + offsets, within, 0.0)


@triton.jit
def table_row(args, TABLE: tl.constexpr, sample):
    """Return the sample's row of the table, or −1 if it has none. An id outside the table counts as none."""
    row = tl.load(args.memory[TABLE.ids] + sample)
    return tl.where((row >= 0) & (row < args.counts[TABLE.rows]), row, -1)


@triton.jit
def gather_block(args, TERM: tl.constexpr, row, rows, columns):
    """Return d[row][rows, columns], with zeros past its edges and for row −1."""
    offsets, within = place(TERM.d, rows, columns)
    if TERM.window is not None:
        within &= ((columns >= TERM.window[0]) & (columns < TERM.window[1]))[None, :]
    return _load_in_row(args, TERM.d.slot, TERM.table, row, offsets, within)


@triton.jit
def factor_row(args, JOINED: tl.constexpr, sample):
    return 0 if JOINED.table is None else table_row(args, JOINED.table, sample)


@triton.jit
def load_factor(args, JOINED: tl.constexpr, row, ranks, columns):
    """Return a block of thin terms' factor in x's dtype. `row` is `factor_row`'s."""
    if JOINED.table is None:
        factor = load_block(args, JOINED.factor, ranks, columns)
    else:
        offsets, within = place(JOINED.factor, ranks, columns)
        factor = _load_in_row(args, JOINED.factor.slot, JOINED.table, row, offsets, within)
    return factor.to(args.memory[JOINED.narrow.slot].dtype.element_ty)


@triton.jit
def _load_in_row(args, SLOT: tl.constexpr, TABLE: tl.constexpr, row, offsets, within):
    return tl.load(args.memory[SLOT] + row * args.counts[TABLE.row_stride] + offsets, within & (row >= 0), 0.0)


@triton.jit
def load_token(args, MATRIX: tl.constexpr, token, present, rows, columns):
    """Return a block of one token of an activation, read as MATRIX; zeros unless the token is `present`."""
    offsets, within = place(MATRIX, rows, columns)
    return tl.load(args.memory[MATRIX.slot] + token * (MATRIX.rows * MATRIX.columns) + offsets, within & present, 0.0)


@triton.jit
def token_rows(args, BUFFER: tl.constexpr, first, token, column):
    """Return pointers to a `PerToken` buffer's [first + token, column]. `first` has 64 bits."""
    corner = args.memory[BUFFER.slot] + (first * BUFFER.stride + BUFFER.offset)
    return corner + (token[:, None] * BUFFER.stride + column[None, :])


@triton.jit
def load_gates(args, GATE: tl.constexpr, first, token, count):
    return tl.load(args.memory[GATE.slot] + (first + token) * GATE.stride + GATE.offset, token < count, 0.0)


@triton.jit
def applies(args, JOINED: tl.constexpr, first, count, TILE: tl.constexpr):
    """Tell whether any of these tokens needs any of these terms."""
    if JOINED.gated:
        opened = tl.zeros((TILE,), tl.int32)
        for index in tl.static_range(len(JOINED.terms)):
            opened |= (load_gates(args, JOINED.terms[index].gate, first, tl.arange(0, TILE), count) != 0).to(tl.int32)
        needed = tl.max(opened) != 0
    else:
        needed = True
    return needed


@triton.jit
def accumulate(total, left, right, PRECISION: tl.constexpr):
    """Return total + left · right, for one step of a long sum.

    In float32 a product is a chain of multiply-adds, and one chain over 14,336 terms errs by 2e-6. So each step is
    summed apart, and subtracted, because the compiler would fold an addition back into the chain.
    """
    if left.dtype == tl.float32 and PRECISION == "ieee":
        total -= tl.dot(-left, right, input_precision=PRECISION)
    else:
        total = tl.dot(left, right, total, input_precision=PRECISION)
    return total


@triton.jit
def completed(total):
    """Wait for the product that makes `total`, by using it in an instruction that then compiles to nothing.

    A loop needs this where it computes a product's left operand. Triton would let the product run on into the next
    step, and `ptxas` before 13.3 may then put that step's values in the registers that the product still reads.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], tl.float32, is_pure=True, pack=1)


@triton.jit
def _mix(value):
    value = (value ^ (value >> 16)) * MIX_FIRST
    value = (value ^ (value >> 15)) * MIX_SECOND
    return value ^ (value >> 15)


@triton.jit
def load_seed(args, DROPOUT: tl.constexpr):
    """Kernels do this before their loops, in which a load would hold up the products."""
    return 0 if DROPOUT is None else tl.load(args.memory[DROPOUT.slot] + DROPOUT.seed)


@triton.jit
def keep_mask(args, DROPOUT: tl.constexpr, seed, token, column):
    """Return `m2a_kernels.dropout.keep_mask` at `token` and `column`, which broadcast against each other."""
    key = _mix(_mix(token.to(tl.uint32) ^ seed.to(tl.uint32)) + (seed >> 32).to(tl.uint32))
    threshold = args.counts[DROPOUT.threshold].to(tl.int32)
    return (_mix(key + column.to(tl.uint32) * COLUMN_STEP) >> 8).to(tl.int32) >= threshold
