"""Plan a case's Triton launches on tensors that have no memory, to compile them for a GPU that is not here."""

from collections.abc import Iterator

import torch

from m2a_kernels.backends.triton.compiler import Signature
from m2a_kernels.backends.triton.launch import Launch
from m2a_kernels.backends.triton.runner import Runner
from m2a_kernels.backends.triton.tiles import Chip
from m2a_kernels.call import Call, flatten
from m2a_kernels.checks.cases import Case, Output
from m2a_kernels.checks.problem import Target, make_problem
from m2a_kernels.factors import factor_shapes
from m2a_kernels.form import Form
from m2a_kernels.gradient import Wiring
from m2a_kernels.validation import make_call


def attention(
    d_in: int,
    d_value: int,
    rank: int = 16,
    *,
    packed: bool = False,
    dropout: float = 0.0,
    side: int | None = None,
    kind: str = "kron",
) -> Case:
    """Return query, key and value as the wrapper trains them, with float32 factors.

    That is a LoRA, a gated one and two attributes of this `side`; or, if `kind` is "lora", a LoRA for each id alone.
    """

    def adapted(d_out: int) -> Output:
        if kind == "lora":
            return Output(d_out, (rank,), dropout=dropout, tables=("ab",))
        return Output(d_out, (rank, rank), (factor_shapes(d_in, d_out, side),) * 2, gated=(1,), dropout=dropout)

    outputs = (adapted(d_in), Output(d_value), adapted(d_value))
    return Case(d_in, outputs, packed=packed, fp32_factors=True, frozen=("weight", "bias"))


def launches_of(case: Case, dtype: torch.dtype, chip: Chip, schedule: str) -> Iterator[tuple[str, Launch, Signature]]:
    """Yield each launch of both passes, with its name and its signature."""
    problem = make_problem(case, Target("triton", torch.device("meta"), dtype))
    call = make_call(Call(problem.x, problem.projections, problem.cu_seqlens), schedule, numbered=True)
    tensors, layout, _ = flatten(call)
    form = Form(call, schedule, Wiring(layout, [tensor.requires_grad for tensor in tensors]).wanted)
    for direction in ("forward", "backward"):
        runner = Runner(form, chip, backward=direction == "backward")
        strides = [tensors[slot].stride(0) for slot in runner.numbers.tables]
        variant = runner.variant([0] * len(runner.dtypes), strides, tensors)
        for step in variant.steps:
            if isinstance(step, Launch):
                yield f"{direction} {step.name}", step, variant.signature
