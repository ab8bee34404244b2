"""Every wrong argument is refused with its name and its value."""

import pytest
import torch

from m2a_kernels import Kron, LoRA, Projection, m2a_adapters, m2a_linear, m2a_projections

X, W = torch.ones(2, 3, 6), torch.ones(4, 6)
A, B, C, D, IDS = torch.ones(5, 6), torch.ones(4, 5), torch.ones(3, 2), torch.ones(7, 2, 2), torch.tensor([0, 6])
PACKED = X.flatten(0, 1)

WRONG = [
    ({"x": X[None]}, r"x has shape \[1, 2, 3, 6\]"),
    ({"x": X.long()}, "x has dtype torch.int64"),
    ({"x": [1.0]}, "x is a list"),
    ({"weight": W.T}, r"weight has shape \[6, 4\]; expected \[d_out, 6\]"),
    ({"weight": W.half()}, "weight has dtype torch.float16; expected torch.float32"),
    ({"weight": W.to("meta")}, "weight is on meta; expected x's device, cpu"),
    ({"weight": None}, "weight is None"),
    ({"bias": torch.ones(5)}, r"bias has shape \[5\]; expected \[4\]"),
    ({"lora": LoRA(A, B)}, "lora is a LoRA; expected a list"),
    ({"lora": [(A, B)]}, r"lora\[0\] is a tuple"),
    ({"lora": [LoRA(A.T, B)]}, r"lora\[0\].a has shape \[6, 5\]"),
    ({"lora": [LoRA(A[:0], B[:, :0])]}, "rank of at least 1"),
    ({"lora": [LoRA(A, B), LoRA(A, B.T)]}, r"lora\[1\].b has shape \[5, 4\]; expected \[4, 5\]"),
    ({"lora": [LoRA(A.double(), B)]}, r"lora\[0\].a has dtype torch.float64"),
    ({"lora": [LoRA(A, B, scale=float("nan"))]}, r"lora\[0\].scale is nan"),
    ({"lora": [LoRA(A, B, scale=torch.tensor(1.0))]}, r"lora\[0\].scale is a Tensor"),
    ({"lora": [LoRA(A, B, dropout=1.0)]}, r"lora\[0\].dropout is 1.0"),
    ({"lora": [LoRA(A, B, gate=torch.ones(3))]}, r"lora\[0\].gate has shape \[3\]; expected \[2\]"),
    ({"lora": [LoRA(A, B, gate=torch.ones(2, requires_grad=True))]}, r"lora\[0\].gate requires a gradient"),
    ({"lora": [LoRA(A.expand(7, 5, 6), B)]}, r"which is a table's, but lora\[0\].ids is None"),
    ({"lora": [LoRA(A, B, ids=IDS)]}, "a and b are both shared"),
    ({"lora": [LoRA(A.expand(7, 5, 6), B.expand(8, 4, 5), ids=IDS)]}, r"a has 7 rows and lora\[0\].b has 8"),
    ({"lora": [LoRA(A, B.expand(0, 4, 5), ids=IDS)]}, r"b has shape \[0, 4, 5\]; expected at least one row"),
    ({"lora": [LoRA(A, B.T.expand(7, 5, 4), ids=IDS)]}, r"expected \[rows, 4, 5\]"),
    ({"lora": [LoRA(A, B.expand(7, 4, 5), ids=IDS[:1])]}, r"lora\[0\].ids has shape \[1\]"),
    ({"lora": [LoRA(A, B.expand(6, 4, 5), ids=IDS)]}, r"lora\[0\].ids has the id 6 at position 1.* 6 rows"),
    ({"kron": [Kron(C.T, D, IDS)]}, "p·q = 4 to m·n = 6 features; expected 6 to 4"),
    ({"kron": [Kron(C, D[0], IDS)]}, r"kron\[0\].d has shape \[2, 2\]"),
    ({"kron": [Kron(C, D[:0], IDS)]}, "at least one row"),
    ({"kron": [Kron(C, D, IDS.float())]}, r"kron\[0\].ids has dtype torch.float32"),
    ({"kron": [Kron(C, D, IDS[:, None])]}, r"kron\[0\].ids has shape \[2, 1\]"),
    ({"kron": [Kron(C, D, IDS.to("meta"))]}, r"kron\[0\].ids is on meta"),
    ({"kron": [Kron(C, D, IDS), Kron(C, D, IDS + 1)]}, r"kron\[1\].ids has the id 7 at position 1.* 7 rows"),
    ({"kron": [Kron(C, D, IDS - 2)]}, r"kron\[0\].ids has the id -2"),
    ({"cu_seqlens": torch.tensor([0, 6])}, r"x has shape \[2, 3, 6\]"),
    ({"x": PACKED, "cu_seqlens": torch.tensor([0, 2, 7])}, r"number of tokens, 6; got tensor\(\[0, 2, 7\]"),
    ({"x": PACKED, "cu_seqlens": torch.tensor([1, 2, 6])}, "cu_seqlens must start at 0"),
    ({"x": PACKED, "cu_seqlens": torch.tensor([0, 9, 6])}, "never fall"),
    ({"x": PACKED, "cu_seqlens": torch.tensor([0.0, 6.0])}, "cu_seqlens has dtype torch.float32"),
    ({"backend": "gpu"}, "backend is 'gpu'"),
    ({"schedule": "outside"}, "schedule is 'outside'"),
]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(("change", "message"), WRONG, ids=[message[:40] for _, message in WRONG])
def test_wrong_argument(backend, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        m2a_linear(**{"x": X, "weight": W, "backend": backend, **change})


def test_tables_of_unequal_lengths_are_refused_after_a_valid_call_too():
    m2a_linear(X, W, lora=[LoRA(A.repeat(7, 1, 1), B.repeat(7, 1, 1), ids=IDS)], backend="cpu")
    with pytest.raises(ValueError, match="expected the same"):
        m2a_linear(X, W, lora=[LoRA(A.repeat(7, 1, 1), B.repeat(2, 1, 1), ids=IDS)], backend="cpu")


@pytest.mark.parametrize(
    ("projection", "message"),
    [
        (Projection(W.T), r"projections\[1\].weight has shape"),
        (Projection(W, base=X), "both given"),
        (Projection(bias=torch.ones(4)), "without"),
        (Projection(base=torch.ones(2, 4)), r"base has shape \[2, 4\]; expected \[2, 3, d_out\]"),
        (Projection(), "no weight or base"),
    ],
)
def test_wrong_projection(projection, message):
    with pytest.raises(ValueError, match=message):
        m2a_projections(X, [Projection(W), projection])


def test_factors_of_mixed_dtypes_each_get_their_own_gradient():
    a, b = A.clone().requires_grad_(), B.bfloat16().requires_grad_()
    y = m2a_adapters(X.bfloat16(), lora=[LoRA(a, b, gate=torch.tensor([True, False]))], backend="cpu")
    y.sum().backward()
    assert y[0].eq(30).all() and y[1].eq(0).all()
    assert (a.grad.dtype, b.grad.dtype) == (torch.float32, torch.bfloat16)
    assert a.grad.eq(12).all() and b.grad.eq(18).all()
