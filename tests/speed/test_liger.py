"""The real Liger Kernel, under Triton's interpreter where there is no GPU: applied by the user, and by `speed_up`."""

import copy
import types

import numpy as np
import pytest
import torch
from support.compiled_blocks import batch, graphs, only, step, use_compiler
from support.tiny_models import randomise, tiny_model
from support.wrapped_models import ATTRIBUTES, assert_same, wrapped
from transformers.models.llama import modeling_llama

import m2a
from m2a.speed.blocks import liger
from m2a.wrapper import shortcuts

patches = pytest.importorskip("liger_kernel.transformers")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def llama_is_restored(monkeypatch):
    for name in ("apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP"):
        monkeypatch.setattr(modeling_llama, name, getattr(modeling_llama, name))


@pytest.fixture(autouse=True)
def interpreter_runs_liger(monkeypatch):
    """The interpreter lacks libdevice, and does not make a scalar of a float argument, as the compiler does."""
    if DEVICE == "cpu":
        import triton.language as tl
        from triton.runtime import interpreter

        def convert(value, others=interpreter._implicit_cvt):
            if type(value) is not float:
                return others(value)
            return tl.tensor(interpreter.TensorHandle(np.array([value], dtype=np.float32), tl.float32), tl.float32)

        monkeypatch.setattr(interpreter, "_implicit_cvt", convert)
        monkeypatch.setattr("liger_kernel.ops.rms_norm.rsqrt", lambda x: tl.rsqrt(x))


def wrap(backbone, **settings):
    torch.manual_seed(1)
    config = m2a.M2AConfig(ATTRIBUTES, rank=2, **{"coarse_targets": "all-linear", **settings})
    return randomise(m2a.get_m2a_model(backbone, config)).to(DEVICE).train()


def small(model):
    return {name: tensor.to(DEVICE) for name, tensor in batch(model, 3, 3).items()}


def kernels_in(loss):
    found, nodes = set(), [loss.grad_fn]
    for node in nodes:
        nodes += [each for each, _ in node.next_functions if each is not None and each not in nodes]
        found.add(node.name())
    return {name.removeprefix("Liger").removesuffix("FunctionBackward") for name in found if "Liger" in name}


@pytest.mark.parametrize("with_loss", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("when", ["before wrapping", "after wrapping", "after speed_up"])
def test_ligers_patches_keep_the_adapters(monkeypatch, when, with_loss):
    use_compiler(monkeypatch, "m2a_counting")
    plain = wrap(tiny_model("llama", "clm"), fine_targets="all-linear")
    expected, backbone = step(plain, small(plain)), tiny_model("llama", "clm")
    if when == "before wrapping":
        patches.apply_liger_kernel_to_llama(model=backbone, fused_linear_cross_entropy=with_loss)
    model = wrap(backbone, fine_targets="all-linear")
    if when == "after wrapping":
        patches.apply_liger_kernel_to_llama(model=model.backbone, fused_linear_cross_entropy=with_loss)
    report = m2a.speed_up(model)
    if when == "after speed_up":
        patches.apply_liger_kernel_to_llama(model=model.backbone, fused_linear_cross_entropy=with_loss)
    else:
        assert report["blocks"] == (False, "the blocks use Liger's kernels already")
    assert_same(step(model, small(model)), expected, 1e-4)
    assert kernels_in(model(**small(model)).loss) >= {"RMSNorm", "SiLUMul", "Rope"}
    assert not graphs


def test_ligers_loss_may_not_skip_an_adapted_head():
    model = wrap(tiny_model("llama", "clm"), coarse_targets=["lm_head"])
    patches.apply_liger_kernel_to_llama(model=model.backbone, rope=False, rms_norm=False, swiglu=False)
    with pytest.raises(RuntimeError, match="Liger Kernel uses the weight of lm_head"):
        model(**small(model))


@pytest.mark.parametrize("when", ["before", "after"])
def test_ligers_fused_mlp_may_not_skip_adapters(when):
    fused = pytest.importorskip("liger_kernel.transformers.mlp").LigerMLP
    backbone = tiny_model("llama", "clm")
    model = wrap(backbone) if when == "after" else None
    for block in backbone.model.layers:
        block.mlp.forward = types.MethodType(fused.forward, block.mlp)
    model = model or wrap(backbone)
    with pytest.raises(RuntimeError, match=r"uses the weight of model\.layers\.0\.mlp\.gate_proj"):
        model(**small(model))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    use_compiler(monkeypatch, "none")
    monkeypatch.setattr(liger, "_serves", lambda device: True)


@pytest.mark.parametrize(
    ("family", "settings", "kernels"),
    [
        ("llama", {}, {"RMSNorm", "SiLUMul"}),
        ("qwen3", {"num_key_value_heads": 2, "head_dim": 6, "hidden_act": "gelu"}, {"RMSNorm"}),
        ("gemma", {"num_key_value_heads": 2, "head_dim": 6}, set()),  # Its norm adds 1 to the weight.
    ],
)
def test_liger_serves_blocks_that_are_not_compiled(as_on_a_gpu, family, settings, kernels):
    fast, plain = (wrap(tiny_model(family, "clm", **settings)) for _ in range(2))
    assert only(fast, "projections", "blocks")["blocks"].applied == bool(kernels)
    fast = copy.deepcopy(fast)
    assert kernels_in(fast(**small(fast)).loss) == kernels
    assert_same(step(fast, small(fast)), step(plain, small(plain)), 1e-4)
    assert not kernels_in(fast.eval()(**small(fast)).loss)
    shortcuts.undo(fast.backbone)
    assert not kernels_in(fast.train()(**small(fast)).loss)


def test_a_second_backward_pass_through_overwritten_tensors_is_refused(as_on_a_gpu):
    model = wrap(tiny_model("llama", "clm"))
    only(model, "blocks")
    loss = model(**small(model)).loss
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="second backward pass"):
        loss.backward()


def test_off_a_gpu_liger_is_not_used(monkeypatch):
    use_compiler(monkeypatch, "none")
    assert not only(wrapped("llama", "clm"), "blocks")["blocks"].applied
