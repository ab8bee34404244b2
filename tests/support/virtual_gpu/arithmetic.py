"""Instructions in which each thread works on its own registers."""

import operator

import numpy as np
from support.virtual_gpu.machine import instruction
from support.virtual_gpu.operands import HALVES, dtype_of, reader, writer
from support.virtual_gpu.ptx import parse, size_of


def elementwise(statement, function, kinds=None, result=None):
    """Apply `function` to the sources. They and the result have the statement's type, unless others are given."""
    destination, *sources = statement.operands
    kinds = kinds or [statement.type] * len(sources)
    readers = [reader(source, kind) for source, kind in zip(sources, kinds, strict=True)]
    write = writer(destination, result or statement.type)
    return lambda group: write(group, function(*[read(group) for read in readers]))


def _is_float(kind):
    return "f" in kind


def _doubled(kind):
    return f"{kind[0]}{16 * size_of(kind)}"


_PLAIN = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "copysign": lambda sign, value: np.copysign(value, sign),
    "max": np.fmax,
    "min": np.fmin,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "rem": np.fmod,
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}


@instruction(*_PLAIN, allows="rn|s16x2")
def _plain(statement):
    function = _PLAIN[statement.name]
    if "s16x2" not in statement.modifiers:
        return elementwise(statement, function)

    def by_halves(a, b):
        low, high = (function((a >> by).astype(np.int16), (b >> by).astype(np.int16)) for by in (0, 16))
        return high.astype(np.uint32) << 16 | low.astype(np.uint16)

    return elementwise(statement, by_halves, ["b32", "b32"], "b32")


_ROUGH = {"ex2": np.exp2, "lg2": np.log2, "rcp": np.reciprocal, "rsqrt": lambda a: a**-0.5, "sqrt": np.sqrt}


@instruction(*_ROUGH, allows="rn|approx|ftz")
def _rough(statement):
    return elementwise(statement, _ROUGH[statement.name])


@instruction("div", allows="rn|full|approx")
def _divide(statement):
    return elementwise(statement, np.divide if _is_float(statement.type) else lambda a, b: (a - np.fmod(a, b)) // b)


@instruction("fma", allows="rn")
def _fused_multiply_add(statement):
    return elementwise(statement, lambda a, b, c: np.multiply(a, b, dtype=np.float64) + c)


@instruction("mul", "mad", allows="rn|lo|hi|wide")
def _multiply(statement):
    kind, bits = statement.type, 8 * size_of(statement.type)
    result = _doubled(kind) if "wide" in statement.modifiers else kind

    def multiply(a, b):
        if "wide" in statement.modifiers:
            return np.multiply(a, b, dtype=dtype_of(result))
        if "hi" in statement.modifiers:
            exact = object if bits == 64 else dtype_of(_doubled(kind))
            return (a.astype(exact) * b.astype(exact) >> bits).astype(a.dtype)
        return a * b

    if statement.name == "mul":
        return elementwise(statement, multiply, result=result)
    return elementwise(statement, lambda a, b, c: multiply(a, b) + c, [kind, kind, result], result)


@instruction("shl", "shr")
def _shift(statement):
    # NumPy, like PTX, shifts every bit out when the count reaches the width.
    shift = np.left_shift if statement.name == "shl" else np.right_shift
    return elementwise(statement, lambda a, by: shift(a, np.minimum(by, 64).astype(a.dtype)), [statement.type, "u32"])


@instruction("shf", allows="l|r|wrap|clamp")
def _funnel_shift(statement):
    def shift(low, high, count):
        count = count & 31 if "wrap" in statement.modifiers else np.minimum(count, 32)
        both = high.astype(np.uint64) << 32 | low
        return both << count >> 32 if "l" in statement.modifiers else both >> count

    return elementwise(statement, shift)


@instruction("bfe")
def _extract_bits(statement):
    bits = 8 * size_of(statement.type)

    def extract(a, start, length):
        spare = (bits - np.minimum(length & 255, bits)).astype(a.dtype)
        return a >> (start & 255).astype(a.dtype) << spare >> spare

    return elementwise(statement, extract, [statement.type, "u32", "u32"])


@instruction("bfi")
def _insert_bits(statement):
    def insert(field, a, start, length):
        window = ~(~np.zeros_like(a) << (length & 255)) << (start & 255)
        return a & ~window | field << (start & 255) & window

    return elementwise(statement, insert, [statement.type, statement.type, "u32", "u32"])


@instruction("popc")
def _count_ones(statement):
    return elementwise(statement, lambda a: np.unpackbits(a[..., None].view(np.uint8), axis=-1).sum(-1), result="u32")


@instruction("clz")
def _count_leading_zeros(statement):
    bits = 8 * size_of(statement.type)
    return elementwise(statement, lambda a: sum(a >> shift == 0 for shift in range(bits)), result="u32")


@instruction("prmt")
def _permute_bytes(statement):
    def permute(low, high, selectors):
        both, result = high.astype(np.uint64) << 32 | low, 0
        for place in range(4):
            selector = selectors >> 4 * place
            byte = both >> 8 * (selector & 7) & 255
            if (selector & 8).any():  # The byte's sign fills it.
                byte = np.where(selector & 8, (byte >> 7) * 255, byte)
            result = result | byte << 8 * place
        return result

    return elementwise(statement, permute)


@instruction("selp")
def _select(statement):
    def select(a, b, chosen):
        count = np.count_nonzero(chosen)
        return a if count == chosen.size else np.where(chosen, a, b) if count else b

    return elementwise(statement, select, [statement.type, statement.type, "pred"])


_ORDERED = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")}
_ORDERED["ne"] = lambda a, b: (a < b) | (a > b)
_COMPARISONS = {
    **_ORDERED,
    "lo": operator.lt,
    "ls": operator.le,
    "hi": operator.gt,
    "hs": operator.ge,
    **{name + "u": lambda a, b, holds=holds: holds(a, b) | (a != a) | (b != b) for name, holds in _ORDERED.items()},
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}


@instruction("setp", allows="|".join(_COMPARISONS))
def _compare(statement):
    return elementwise(statement, _COMPARISONS[statement.modifiers[0]], result="pred")


_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@instruction("cvt", allows="rn|" + "|".join(_TO_WHOLE))
def _convert(statement):
    result, source = statement.types

    def convert(*values):
        if result.endswith("x2"):  # The first source goes into the upper half.
            return np.stack(np.broadcast_arrays(*values[::-1]), axis=-1)
        (value,) = values
        if statement.modifiers and statement.modifiers[0] in _TO_WHOLE:
            value = _TO_WHOLE[statement.modifiers[0]](value)
            if not _is_float(result):
                limits = np.iinfo(dtype_of(result))
                value = np.clip(np.nan_to_num(value.astype(np.longdouble)), limits.min, limits.max)
        return value.astype(np.float32) if result in HALVES and not _is_float(source) else value

    return elementwise(statement, convert, [source] * (len(statement.operands) - 1), result)


@instruction("mov", "cvta", allows="to|global")
def _move(statement):
    (destination, source), kind = statement.operands, statement.type
    if isinstance(source, str) and source.startswith("assert"):
        return _move_string(destination, source)
    if not isinstance(source, list) and not isinstance(destination, list):
        return elementwise(statement, lambda value: value)

    parts = source if isinstance(source, list) else destination
    bits, whole = 8 * size_of(kind) // len(parts), dtype_of(kind)
    if parts is source:
        readers, write = [reader(part, f"b{bits}") for part in parts], writer(destination, kind)
        return lambda group: write(group, sum(read(group).astype(whole) << bits * i for i, read in enumerate(readers)))
    read, writers = reader(source, kind), [writer(part, f"b{bits}") for part in parts]

    def unpack(group):
        value = read(group)
        for index, write in enumerate(writers):
            write(group, value >> bits * index)

    return unpack


def _move_string(destination, symbol):
    """An assertion's strings are only ever passed to it, so a string's number can stand for its address."""
    write = writer(destination, "b64")
    return lambda group: write(group, np.full((1, 1), list(parse(group.launch.kernel.ptx).strings).index(symbol)))
