import subprocess
import sys

import pytest
import torch
from torch import nn

from m2a_kernels import M2ALinear, factor_shapes
from m2a_kernels.dispatch import record_backends


def trained(base, **options):
    layer = M2ALinear(base, [3, 5], rank=2, lora_scale=0.5, kron_scale=0.25, **options)
    for factor in (layer.b, *layer.d):
        nn.init.normal_(factor)
    return layer


def test_a_new_layer_equals_its_base_and_every_adapter_learns():
    base, x = nn.Linear(12, 20), torch.randn(2, 4, 12)
    layer = M2ALinear(base, 3)
    y = layer(x, torch.tensor([2, -1]))
    torch.testing.assert_close(y, base(x))
    y.sum().backward()
    assert layer.b.grad.any()
    assert layer.d[0].grad.flatten(1).any(1).tolist() == [False, False, True]


@pytest.mark.parametrize("lead", [(2,), (2, 4), (2, 3, 4)])
@pytest.mark.parametrize("hooked", [False, True])
def test_the_formula(lead, hooked):
    base, x, ids = nn.Linear(12, 20), torch.randn(*lead, 12), torch.tensor([[2, -1], [0, 4]])
    if hooked:
        base.register_forward_hook(lambda module, inputs, output: output * 3)
    layer = trained(base)
    with record_backends() as ran:
        y = layer(x, ids)
    assert ran == ["cpu"]
    for sample, row in enumerate(ids.tolist()):
        delta = 0.5 * (layer.b @ layer.a).T
        delta += sum(0.25 * torch.kron(layer.c[k], layer.d[k][row[k]]) for k in range(2) if row[k] >= 0)
        torch.testing.assert_close(y[sample], base(x[sample]) + x[sample] @ delta)


def test_ids_may_be_left_out_and_dropout_is_off_only_in_evaluation():
    layer, x, unknown = trained(nn.Linear(12, 20), dropout=0.5), torch.randn(2, 4, 12), torch.full((2, 2), -1)
    assert not torch.equal(layer(x, unknown), layer(x, unknown))
    with pytest.raises(ValueError, match="ids is missing"):
        layer(x)
    layer.eval()
    assert torch.equal(layer(x), layer(x, unknown))
    with pytest.raises(ValueError, match=r"ids has shape \[2\]; expected \[batch, 2\]"):
        layer(x, unknown[:, 0])


def test_the_layer_compiles_whole():
    layer, x, ids = trained(nn.Linear(12, 20)), torch.randn(2, 4, 12), torch.tensor([[2, -1], [0, 4]])
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x, ids), layer(x, ids))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"num_ids": [3, 0]}, "num_ids is"), ({"rank": -1}, "rank is -1"), ({"shapes": (3, 3, 4, 5)}, "p·q = 12")],
)
def test_wrong_options(options, message):
    with pytest.raises(ValueError, match=message):
        M2ALinear(nn.Linear(12, 20), **options)


@pytest.mark.parametrize(
    ("widths", "shapes"),
    [((768, 768), (32, 24, 24, 32)), ((4096, 1024), (128, 32, 32, 32)), ((37, 29), (37, 1, 1, 29))],
)
def test_default_shapes(widths, shapes):
    assert factor_shapes(*widths) == shapes


def test_the_kernels_do_not_load_transformers():
    code = "import sys, m2a_kernels; print({'transformers', 'pandas', 'm2a'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "set()"
