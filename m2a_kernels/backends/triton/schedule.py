"""Choose between the two schedules, and share a pass's outputs out among their kernels and the library's GEMM."""

from collections.abc import Sequence

import torch

from m2a_kernels.backends.triton.beside import beside
from m2a_kernels.backends.triton.inside import inside
from m2a_kernels.backends.triton.launch import Launcher
from m2a_kernels.backends.triton.operands import Matrix, Output, Source, output_grid
from m2a_kernels.backends.triton.tiles import Chip
from m2a_kernels.call import Call
from m2a_kernels.terms import Projection, output_width

_WIDEST = 2048
_TILE_TOKENS, _TILE_COLUMNS = 256, 128
_LEAST_TILES = 128  # about one for each of an H100's multiprocessors


def choose_schedule(call: Call, chip: Chip) -> str:
    """Return "inside" or "beside". docs/triton.md gives the reason for each condition."""
    if call.schedule != "auto":
        return call.schedule
    if chip.arch != 90 or call.x.dtype == torch.float32:
        return "beside"
    tokens, d_in = call.x.shape
    adapted = [projection for projection in call.projections if projection.kron]
    if not adapted or not all(_folds_well(projection, d_in) for projection in adapted):
        return "beside"
    if any(term.dropout > 0 or term.gate is not None for term in call.loras):
        return "beside"
    # A packed batch's lengths are on the device, so assume that each segment wastes half a tile.
    padding = call.samples * (-call.seq_len % _TILE_TOKENS if call.cu_seqlens is None else _TILE_TOKENS // 2)
    tiles = tokens // _TILE_TOKENS * (d_in // _TILE_COLUMNS)
    return "inside" if 16 * padding <= tokens and tiles >= _LEAST_TILES else "beside"


def _folds_well(projection: Projection, d_in: int) -> bool:
    (q, n), *others = {term.d.shape[1:] for term in projection.kron}
    narrow = max(d_in, output_width(projection)) <= _WIDEST
    return narrow and len(projection.kron) <= 2 and not others and q % 32 == 0 and n % 32 == 0


def fill(launcher: Launcher, outputs: Sequence[Output]) -> None:
    """Compute the outputs. A source's weight may be None, and its Kronecker terms may be none."""
    fused = choose_schedule(launcher.call, launcher.chip) == "inside"
    folded: list[Output] = []
    rounds: list[list[Output]] = []
    added: list[tuple[Output, list[Source]]] = []
    for output in outputs:
        weighted = [source for source in output.sources if source.weight is not None]
        adapted = [source for source in output.sources if source.kron]
        if not adapted and not output.expansions:
            _plain(output, weighted)
            continue
        if fused and weighted:
            folded.append(output._replace(sources=tuple(weighted)))
            adapted = [source for source in adapted if source.weight is None]
            output = Output(output.y, output.y, None, (), ())
        else:
            added.append((output, weighted))
        for index, part in enumerate(_by_grid(output, adapted)):
            if index == len(rounds):
                rounds.append([])
            rounds[index].append(part)

    inside(launcher, folded)
    for parts in rounds:
        beside(launcher, parts)
    # The GEMM goes last and adds to y: it has bandwidth to spare for reading y, and the adapters' kernel has none.
    for output, weighted in added:
        _add_products(output, weighted)


def _by_grid(output: Output, sources: list[Source]) -> list[Output]:
    """Split an output into passes of the beside kernel, whose blocks follow one (m, n). Later ones add to the first."""
    grids: dict[tuple[int, int], list[Source]] = {}
    for source in sources:
        grids.setdefault(output_grid(source), []).append(Source(source.x, None, source.kron))
    parts = []
    for group in list(grids.values()) or ([[]] if output.expansions else []):
        parts.append(Output(output.y, output.start, output.bias, tuple(group), output.expansions))
        output = Output(output.y, output.y, None, (), ())
    return parts


def _plain(output: Output, weighted: list[Source]) -> None:
    if not weighted:
        output.y.zero_() if output.start is None else output.y.copy_(output.start)
        return
    x, weight = weighted[0].x, _transposed(weighted[0].weight)
    if output.bias is None:
        torch.mm(x, weight, out=output.y)
    else:
        torch.addmm(output.bias, x, weight, out=output.y)
    _add_products(output, weighted[1:])


def _add_products(output: Output, weighted: list[Source]) -> None:
    for source in weighted:
        output.y.addmm_(source.x, _transposed(source.weight))


def _transposed(weight: Matrix | None) -> torch.Tensor:
    assert weight is not None
    shape, strides = (weight.columns.value, weight.rows.value), (weight.column_stride.value, weight.row_stride.value)
    return weight.data.as_strided(shape, strides)
