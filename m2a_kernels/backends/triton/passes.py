"""The forward and the backward pass of one form, as sequences of steps.

| Step | Forward | Backward |
|---|---|---|
| `prepare` | joins the shared thin factors, gives each token its gates, asserts | the same, without assertions |
| `shrink` | h = s·dropout(x) Aᵀ | g = s·dy B |
| `kron` | y = base + Σ s·Cᵀ X D | dx = Σ s·C dY Dᵀ |
| `expand` | y += bias + h Bᵀ | dx += dropout(g A) |
| the library's GEMM | y += x Wᵀ | dx += dy W |
| `lora_grads` | | partial sums of dA and dB, and of narrow terms' dC and dD |
| `kron_grads` | | partial sums of wide terms' dC and dD |
| `reduce` | | adds the partial sums, a table's by id |

One launch covers all projections of a call, except in the two Kronecker kernels. In the *inside* schedule one kernel
replaces `kron`, `expand` and the GEMM.

A pass's memory is the call's tensors, `hidden`, each y or dy, the gradients, and then its workspace's buffers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from m2a_kernels.backends.triton.kron_grads import KronGrad, kron_grads
from m2a_kernels.backends.triton.launch import Setting, Step
from m2a_kernels.backends.triton.lora_grads import LoRAGrad, lora_grads
from m2a_kernels.backends.triton.operands import Output, Source
from m2a_kernels.backends.triton.outputs import fill
from m2a_kernels.backends.triton.placement import Operands, Thin, runs
from m2a_kernels.backends.triton.prepare import prepare
from m2a_kernels.backends.triton.reduce import reduce
from m2a_kernels.backends.triton.shrink import shrink
from m2a_kernels.form import Form
from m2a_kernels.terms import tables_of


def forward(form: Form, setting: Setting, strides: dict[int, tuple[int, ...]]) -> list[Step]:
    operands, call = Operands(form, setting, strides), form.call
    outputs = []
    for projection, y, width, loras in zip(
        call.projections, operands.activations, form.widths, operands.thin, strict=True
    ):
        sources = operands.sources(projection, 0, transposed=False)
        joined = operands.join(loras, operands.hidden, of_a=False)
        outputs.append(Output(y, width, form.slot(projection.base), form.slot(projection.bias), sources, joined))

    every = [lora for loras in operands.thin for lora in loras]
    tables = [operands.table(term, getattr(term, name)) for term in call.terms for name in tables_of(term)[:1]]
    return [
        *prepare(operands.copies, operands.gates, setting.boundaries, tables),
        *shrink(setting, [(0, joined) for joined in operands.join(every, operands.hidden, of_a=True)]),
        *fill(setting, outputs, fused=form.schedule == "inside", transposed=False),
    ]


def backward(form: Form, setting: Setting, strides: dict[int, tuple[int, ...]]) -> list[Step]:
    operands, call = Operands(form, setting, strides), form.call
    dx, rank = operands.grad(call.x), form.rank
    g = setting.workspace.reserve(form.dtype, lambda args: args.tokens * rank) if rank else 0
    every = [lora for loras in operands.thin for lora in loras]

    def gradients(terms: Sequence[Thin], wide: int, narrow: int, *, of_a: bool) -> Iterator[LoRAGrad]:
        targets = {}
        for term in terms:
            if (slot := operands.grad(term.factor(of_a).tensor)) is not None:
                targets[term] = replace(term.factor(of_a).stored.T, slot=slot)
        for run in runs(list(targets), of_a=of_a, reads_factors=False):
            grads, tables = tuple(targets[term] for term in run), tuple(term.factor(of_a).table for term in run)
            yield LoRAGrad(wide, operands.joined(run, narrow, of_a=of_a), grads, tables)

    shrinks, loras = [], list(gradients(every, 0, g, of_a=True))
    krons: dict[tuple[int, tuple[int, ...]], list[KronGrad]] = {}
    sources: tuple[Source, ...] = ()
    for projection, dy, own in zip(call.projections, operands.activations, operands.thin, strict=True):
        needed = [lora for lora in own if dx is not None or operands.grad(lora.a.tensor) is not None]
        shrinks += [(dy, joined) for joined in operands.join(needed, g, of_a=False)]
        loras += gradients(own, dy, operands.hidden, of_a=False)
        for term, placed in operands.wide(projection):
            dc, dd = operands.grad(term.c), operands.grad(term.d)
            if dc is not None or dd is not None:
                krons.setdefault((dy, placed.shape), []).append(KronGrad(placed, dc, dd))
        sources += operands.sources(projection, dy, transposed=True)

    steps: list[Step] = []
    if shrinks or loras:
        steps += prepare(operands.copies, operands.gates, setting.boundaries, None)
    steps += shrink(setting, shrinks)
    if dx is not None:
        output = Output(dx, form.d_in, sources=sources, lora=operands.join(every, g, of_a=True))
        steps += fill(setting, [output], fused=form.schedule == "inside", transposed=True)
    # With a table, a product's partial sums are kept for each sample. The others' would be large if they were.
    launches, sums = lora_grads(setting, [grad for grad in loras if not any(grad.tables)])
    gathered, gathered_sums = lora_grads(setting, [grad for grad in loras if any(grad.tables)])
    launches, sums = launches + gathered, sums + gathered_sums
    for (dy, _), alike in krons.items():
        launch, own_sums = kron_grads(setting, 0, dy, alike)
        launches.append(launch)
        sums = own_sums + sums  # They take longest, and so start first.
    return [*steps, *launches, *reduce(setting, sums)]
