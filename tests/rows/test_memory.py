"""A formula for the memory of training: against a real run, and as the source of the 8B table in docs/scaling.md."""

import gc
import logging
from pathlib import Path

import pytest
import torch
import transformers
from support.tiny_models import tiny_model, tokens

import m2a
from m2a.rows.gradients import RowGradient, RowWeight

EIGHT_B = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
)


def formula(config, storage, ids, rank=16, id_dim=16):
    """Return the bytes of the shared modules in training, of the table, and of the table's optimiser state."""
    d, f, layers = config.hidden_size, config.intermediate_size, config.num_hidden_layers
    v = d * config.num_key_value_heads // config.num_attention_heads
    shared = layers * (2 * rank * (3 * d + v) + rank * (d + f) + 2 * d)
    width = layers * (d + v)
    if storage == "projected":
        shared, width = shared + width * id_dim, id_dim
    return 16 * shared, 4 * ids * width, 4 * ids * (width + 2)


def live_bytes():
    gc.collect()
    kinds = (torch.Tensor, torch.nn.Parameter, RowWeight, RowGradient)
    tensors = [t for t in gc.get_objects() if type(t) in kinds and t.device.type == "cpu"]
    tensors += [t.grad for t in tensors if t.is_leaf and t.grad is not None]
    plain = [t for t in tensors if t.layout == torch.strided and not torch._is_functional_tensor(t)]
    plain = [t for t in plain if t.dtype != torch.int64]  # The backbone's checksums are no part of the formula.
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in plain}.values())


@pytest.mark.parametrize("storage", ["table", "projected"])
def test_the_formula_matches_the_tensors_alive_after_a_step(storage):
    backbone = tiny_model("llama", "clm")
    before = live_bytes()
    model = m2a.get_m2a_model(backbone, m2a.M2AConfig({"user": 2000}, storage=storage)).train()
    optimizer = m2a.create_optimizer(model)
    model(tokens(), attribute_ids=torch.tensor([[7], [-1], [1999], [3]]), labels=tokens()).loss.backward()
    optimizer.step()
    assert live_bytes() - before == pytest.approx(sum(formula(backbone.config, storage, 2000)), rel=0.01)


@pytest.mark.parametrize("storage", ["table", "projected"])
def test_the_8b_table_follows_from_the_formula(storage, caplog):
    with torch.device("meta"):
        backbone = transformers.LlamaForCausalLM(EIGHT_B)
    weights = 2 * backbone.num_parameters()
    with caplog.at_level(logging.INFO, "m2a"):
        model = m2a.get_m2a_model(backbone, m2a.M2AConfig({"user": 1_000_000}, storage=storage))
    shared, table, state = formula(EIGHT_B, storage, 1_000_000)
    assert 16 * sum(p.numel() for p in backbone.parameters() if p.requires_grad) == shared
    assert model.tables.fine[0].weight.nbytes == table
    (stated,) = (record for record in caplog.records if f"{table:,} bytes" in record.getMessage())
    assert stated.levelno == (logging.WARNING if storage == "table" else logging.INFO)

    sizes = " | ".join(
        f"{size / 1e9:,.2f}" for size in (weights, shared, table, state, weights + shared + table + state)
    )
    assert f"| `{storage}` | {sizes} |" in (Path(__file__).parents[2] / "docs" / "scaling.md").read_text()
