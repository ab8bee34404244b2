"""Compiled blocks under transformers' checkpointing, a user's own `torch.compile`, DDP and FSDP2."""

import functools

import pytest
import torch
import torch.distributed as dist
from support.compiled_blocks import (
    EVERYWHERE,
    assert_same_step,
    batch,
    compiled_calls,
    graphs,
    layers,
    only,
    pair,
    use_compiler,
    with_dropout,
)
from support.wrapped_models import IDS, assert_same, gradients, wrapped
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from m2a.bench.memory import saved_bytes

exhaustive = pytest.mark.exhaustive


@pytest.fixture(autouse=True)
def counting(monkeypatch):
    use_compiler(monkeypatch, "m2a_counting")


@pytest.mark.parametrize(
    ("reentrant", "compiler"),
    [
        pytest.param(False, "m2a_counting_aot", marks=exhaustive),
        pytest.param(True, "m2a_counting_aot", marks=exhaustive),
        pytest.param(False, "inductor", marks=exhaustive),
    ],
)
def test_the_checkpointing_of_transformers(monkeypatch, reentrant, compiler):
    use_compiler(monkeypatch, compiler)
    fast, plain = (with_dropout("llama", "clm", id_dim=4, **EVERYWHERE) for _ in range(2))
    only(fast, "projections", "blocks")
    only(plain, "projections")
    fast.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert compiled_calls(lambda: assert_same_step(fast, plain)) >= 2
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(fast, plain, 3, 9)
    assert len(graphs) == (compiler != "inductor")
    given = batch(fast, 12, 40)  # The generator's state is saved for each mask, and would outweigh a small batch.
    sizes = [saved_bytes(functools.partial(each, **given), list(each.parameters())) for each in (fast, plain)]
    assert sizes[0] < 0.4 * sizes[1]


@exhaustive
@pytest.mark.parametrize("what", ["model", "blocks"])
def test_a_users_own_compile_takes_over(what):
    fast, plain = pair(**EVERYWHERE)
    torch.compiler.reset()
    for module in [fast] if what == "model" else layers(fast):
        module.compile(fullgraph=True, backend="eager")
    assert compiled_calls(lambda: assert_same_step(fast, plain)) == (1 if what == "model" else 2)
    assert not graphs


@exhaustive
@pytest.mark.parametrize("way", ["ddp", "fsdp", "fsdp first"])
def test_ddp_and_fsdp2(monkeypatch, tmp_path, way):
    use_compiler(monkeypatch, "m2a_counting_aot")
    fast, plain = (wrapped("llama", "clm", **EVERYWHERE).train() for _ in range(2))
    dist.init_process_group("gloo", f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    try:
        runner, mesh = fast, init_device_mesh("cpu", (1,))
        if way != "fsdp first":
            only(fast, "projections", "blocks")
        if way == "ddp":
            runner = torch.nn.parallel.DistributedDataParallel(fast, bucket_cap_mb=1e-4)
        else:
            for module in [*layers(fast), fast.backbone]:
                fully_shard(module, mesh=mesh)
            assert only(fast, "projections", "blocks")["blocks"].applied
        for given in (batch(fast), batch(fast, 3, 9)):
            assert compiled_calls(lambda given=given: runner(**given).loss.backward()) == 2
            plain(**given).loss.backward()
        found = {name: g.full_tensor() if isinstance(g, DTensor) else g for name, g in gradients(fast).items()}
        assert_same(found, gradients(plain))
        assert len(graphs) == 1
        assert not any("forward" in vars(module) for module in fast.merge(attribute_ids=IDS[0]).modules())
    finally:
        dist.destroy_process_group()
