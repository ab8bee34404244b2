"""The default shapes of the Kronecker factors."""

import math


def factor_shapes(d_in: int, d_out: int, side: int | None = None) -> tuple[int, int, int, int]:
    """Return (p, q, m, n) for a Kronecker term, so that c is [p, m] and a table's row is [q, n].

    As in the M2A paper, q = m, so an id costs d_out numbers and c costs d_in. It is the largest common divisor of the
    widths that is at most `side`, or by default the square root of the narrower one: 768 features are read as 32×24.
    One id's term has rank q². It runs as a LoRA of that rank if q is at most 8, and q² at most half of each width.
    """
    if d_in < 1 or d_out < 1:
        raise ValueError(f"d_in is {d_in} and d_out is {d_out}; expected both to be at least 1")
    if side is not None and (not isinstance(side, int) or isinstance(side, bool) or side < 1):
        raise ValueError(f"side is {side!r}; expected a whole number of at least 1, or None")
    common = math.gcd(d_in, d_out)
    limit = math.isqrt(min(d_in, d_out)) if side is None else min(side, common)
    q = max(size for size in range(1, limit + 1) if common % size == 0)
    return d_in // q, q, q, d_out // q
