"""The operators under `torch.library`, `torch.compile` and checkpointing, and what they save."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from m2a.bench.memory import saved_bytes
from m2a.bench.rivals import plain_lora
from m2a_kernels import Kron, LoRA, Projection, m2a_adapters, m2a_linear, m2a_projections, ops
from m2a_kernels.call import Call, flatten
from m2a_kernels.checks.cases import CASES, WIDE_CASES
from m2a_kernels.checks.conformance import Target
from m2a_kernels.checks.problem import differentiate, make_problem, project, solve
from m2a_kernels.dispatch import record_backends
from m2a_kernels.gradient import Wiring
from m2a_kernels.validation import make_call

CPU = Target("cpu", torch.device("cpu"), torch.float32)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("case", ["padded", "long_packed", "mixed_sources", "transposed_weight", "no_terms"])
def test_opcheck(case):
    problem = make_problem(CASES[case], CPU)
    call = make_call(Call(problem.x, problem.projections, problem.cu_seqlens), "auto", numbered=True)
    tensors, layout, scalars = flatten(call)
    settings = (layout, scalars, "cpu", "auto")
    tensors = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
    assert set(torch.library.opcheck(ops.forward_op, (tensors, *settings, True)).values()) == {"SUCCESS"}

    wanted = Wiring(layout, [tensor.requires_grad for tensor in tensors]).wanted
    tensors = [tensor.detach() for tensor in tensors]
    assert set(torch.library.opcheck(ops.forward_op, (tensors, *settings, False)).values()) == {"SUCCESS"}
    *dys, hidden = ops.forward_op(tensors, *settings, True)[: len(problem.projections) + 1]
    report = torch.library.opcheck(ops.backward_op, (dys, hidden, wanted, tensors, *settings))
    assert set(report.values()) == {"SUCCESS"}
    for twin, arguments in [
        (torch.ops.m2a.bare_forward.default, (tensors, *settings, True)),
        (torch.ops.m2a.bare_backward.default, (dys, hidden, wanted, tensors, *settings)),
    ]:
        assert set(torch.library.opcheck(twin, arguments, test_utils="test_faketensor").values()) == {"SUCCESS"}


def test_opcheck_of_the_range_checks():
    for op, arguments in [
        (torch.ops.m2a.checked_ids.default, (torch.tensor([1, -1]), 2, "kron[0]")),
        (torch.ops.m2a.sample_of_token.default, (torch.tensor([0, 2, 5]), 5)),
    ]:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("backend", "case", "compiler"),
    [
        ("cpu", "mixed_sources", "inductor"),
        ("auto", "transposed_weight", "inductor"),
        ("cpu", "query_key_value", "aot_eager"),
        ("reference", "long_packed", "aot_eager"),
    ],
)
def test_compiles_whole(backend, case, compiler):
    target = Target(backend, CPU.device, torch.float32)
    problem = make_problem(CASES[case], target)
    compiled = torch.compile(lambda: project(problem, target), fullgraph=True, backend=compiler)
    with record_backends() as ran:
        actual = differentiate(problem, compiled)
    assert ran == ([] if backend == "reference" else ["cpu", "cpu"])
    torch.testing.assert_close(actual, solve(problem, target))


def layer(x, weight, a, b, c, d, ids, backend="cpu"):
    return m2a_linear(x, weight, lora=[LoRA(a, b, 0.5)], kron=[Kron(c, d, ids, 0.25)], backend=backend)


def arguments(batch, seq, rows):
    shapes = [(batch, seq, 12), (20, 12), (7, 12), (20, 7), (4, 2), (rows, 3, 10)]
    return [*(torch.randn(shape, requires_grad=True) for shape in shapes), torch.arange(batch) % rows]


def test_new_sizes_need_no_new_compilation():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for sizes in [(5, 6, 9), (3, 17, 4), (11, 2, 30)]:
        given = arguments(*sizes)
        y = compiled(*given)
        y.sum().backward()
        torch.testing.assert_close(y, layer(*given, backend="reference"))
    assert counter.frame_count == 1


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_bad_id_is_caught_in_compiled_code(backend):
    *given, _ = arguments(2, 3, 4)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="id 4 at position 1"):
        compiled(*given, torch.tensor([0, 4]), backend)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_regenerates_the_dropout_mask(reentrant):
    x, weight, a, b, *_ = arguments(4, 5, 1)

    def forward(x):
        return m2a_linear(x, weight, lora=[LoRA(a, b, dropout=0.5)], backend="cpu").square()

    grads = []
    for run in (forward, lambda x: checkpoint(forward, x, use_reentrant=reentrant)):
        torch.manual_seed(0)
        run(x).sum().backward()
        grads.append([x.grad, a.grad, b.grad])
        x.grad = a.grad = b.grad = None
    torch.testing.assert_close(*grads, rtol=0, atol=0)


def test_an_output_may_go_unused_or_be_changed_in_place():
    grads = []
    for backend in ("cpu", "reference"):
        problem = make_problem(CASES["mixed_sources"], CPU)
        project(problem, Target(backend, CPU.device, torch.float32))[1].relu_().sum().backward()
        grads.append(problem.x.grad)
    torch.testing.assert_close(*grads)


def test_a_frozen_projection_of_a_frozen_input_needs_no_gradient():
    x, weight, a, b, *_ = arguments(2, 3, 4)
    projections = [Projection(weight.detach(), lora=[LoRA(a, b)]), Projection(weight.detach())]
    query, key = m2a_projections(x.detach(), projections, backend="cpu")
    assert query.requires_grad and not key.requires_grad
    (query * key).sum().backward()
    torch.testing.assert_close(b.grad, key.flatten(0, 1).T @ (x @ a.T).flatten(0, 1))


def test_an_incoming_gradient_with_no_storage():
    given = arguments(2, 3, 4)
    layer(*given).sgn().sum().backward()
    assert not any(tensor.grad.any() for tensor in given[:-1])


def test_a_second_derivative_is_refused_rather_than_wrong():
    given = arguments(2, 3, 4)
    (dx,) = torch.autograd.grad(layer(*given).square().sum(), given[0], create_graph=True)
    with pytest.raises(RuntimeError, match='backend="reference"'):
        dx.sum().backward()


def test_a_forward_mode_derivative_is_refused_rather_than_zero():
    x, *given = (tensor.detach() for tensor in arguments(2, 3, 4))
    y = layer(x, *given)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x)
        with pytest.raises(RuntimeError, match='backend="reference"'):
            layer(dual, *given)
        torch.testing.assert_close(forward_ad.unpack_dual(layer(dual, *given, "reference")).tangent, y)
        assert torch.equal(layer(x, *given), y)


def test_a_subclass_sees_the_operator_after_a_planned_call():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    x, *given = arguments(2, 3, 4)
    y = layer(x, *given)
    assert torch.equal(layer(x.as_subclass(Watched), *given), y)
    assert torch.ops.m2a.forward.default in seen


def test_the_reference_has_second_derivatives():
    *given, ids = arguments(2, 2, 2)
    given = [tensor.double() for tensor in given]
    assert torch.autograd.gradgradcheck(lambda *tensors: layer(*tensors, ids, "reference"), given, fast_mode=True)


def test_no_more_is_saved_for_the_backward_pass_than_by_plain_lora():
    problem = make_problem(WIDE_CASES["width_768"], CPU)
    (projection,) = problem.projections
    x, weight, bias, lora = problem.x, projection.weight, projection.bias, projection.lora
    parameters = [weight, bias, *(leaf for leaf in problem.leaves.values() if leaf is not x)]
    plain = saved_bytes(lambda: plain_lora(x, weight, bias, lora), parameters)
    assert plain == (768 + 128) * 1200 * 4
    assert plain <= saved_bytes(lambda: project(problem, CPU), parameters) <= 1.05 * plain
    base = torch.randn_like(x, requires_grad=True)
    assert saved_bytes(lambda: m2a_adapters(x, lora=lora, base=base, backend="cpu"), parameters) == plain
