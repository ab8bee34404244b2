"""Run as two processes by tests/rows/test_distributed.py: train each scenario, and save what came of it."""

import contextlib
import datetime
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from support import sharded_trainer
from support.tiny_models import tokens
from support.wrapped_models import LABELS, wrapped
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import m2a

# Rank 0 takes the first rows of each batch and rank 1 the rest.
STEPS = [
    torch.tensor([[4, 0], [1, 2], [4, 0], [1, 0]]),  # shared ids; no rank uses the general module
    torch.tensor([[0, 0], [1, 0], [2, 1], [3, 2]]),  # disjoint ids
    torch.tensor([[0, 1], [4, 2], [-1, -1], [-1, -1]]),  # rank 0 has no unknown id, and rank 1 no known one
]
SCENARIOS = {
    "ddp": {},
    "ddp, optimiser first, projected": {"model": {"storage": "projected"}, "optimizer_first": True},
    "ddp, no_sync, GradScaler": {"accumulate": True, "scaled": True},
    "ddp, uneven batches": {"split": 1},
    "ddp, reentrant checkpointing": {"reentrant": True},
    "ddp, compiled": {
        "compiled": True,
        "model": {"coarse_targets": [], "fine_targets": ["layer.0.attention.self.value"]},
    },
    "ddp, stock optimiser": {"stock": True},
    "ddp, no_sync, stock optimiser": {"stock": True, "accumulate": True},
    "ddp, a penalty on one rank": {"penalty": True},
    "ddp around an outer module": {"outer": True},
    "ddp, a LoRA for each id and nothing else": {
        "model": {"fine_kind": "lora", "coarse_targets": [], "general": False, "head_modules": []},
        "second_moment": "number",
    },
    "fsdp": {"fsdp": "ignore"},
    "fsdp, a LoRA for each id": {"fsdp": "ignore", "model": {"fine_kind": "lora", "fine_rank": 2}},
    "fsdp on the backbone, projected, clipping in the step": {
        "fsdp": "backbone",
        "model": {"storage": "projected"},
        "max_grad_norm": 0.3,
    },
    "fsdp, tied weights train, checkpointing": {
        "fsdp": "ignore",
        "model": {"family": "gpt2", "task": "clm", "train_backbone": True, "logit_bias": False},
        "reentrant": False,
    },
    "fsdp, sharded tables, stock optimiser": {"fsdp": "all", "stock": True},
}


class Outer(torch.nn.Module):
    """DDP does not learn from this one to leave the tables alone."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *args, **kwargs):
        return self.model(*args, **kwargs)


def build(scenario):
    return wrapped(**{"logit_bias": True, **scenario.get("model", {})}).train()


def shard(model, how):
    mesh = init_device_mesh("cpu", (2,))
    for module in list(model.modules()):
        if type(module).__name__ in ("BertLayer", "GPT2Block"):
            fully_shard(module, mesh=mesh)
    ignored = set(model.tables.parameters()) if how == "ignore" else None
    fully_shard(model.backbone if how == "backbone" else model, mesh=mesh, ignored_params=ignored)


def train(model, scenario, rank=None, watch=contextlib.nullcontext):
    """With no rank, this is the single process that the two must equal."""

    def make_optimizer():
        if scenario.get("stock"):
            return torch.optim.AdamW(model.parameters(), lr=0.01, eps=0.01)
        settings = {"lr": 0.01, "eps": 0.01, "weight_decay": 0.1, "shrinkage": 0.5}
        settings["second_moment"] = scenario.get("second_moment", "row")
        return m2a.create_optimizer(model, **settings, max_grad_norm=scenario.get("max_grad_norm"))

    optimizer = make_optimizer() if scenario.get("optimizer_first") else None
    runner, split, rows = model, scenario.get("split", 2), torch.arange(4)
    if rank is not None:
        rows = rows[split:] if rank else rows[:split]
        if "reentrant" in scenario:
            model.gradient_checkpointing_enable({"use_reentrant": scenario["reentrant"]})
        if "fsdp" in scenario:
            shard(model, scenario["fsdp"])
        else:
            runner = DistributedDataParallel(Outer(model) if scenario.get("outer") else model)
        if scenario.get("compiled"):
            runner = torch.compile(runner, backend="aot_eager")
    optimizer = optimizer or make_optimizer()
    scaler = torch.amp.GradScaler("cpu", enabled=scenario.get("scaled", False))
    parts = rows.split(1) if scenario.get("accumulate") and rank is not None else [rows]
    labels = tokens() if hasattr(model, "lm_head") else LABELS
    for ids in STEPS:
        with watch():
            for part in parts:
                with contextlib.nullcontext() if part is parts[-1] else runner.no_sync():
                    loss = runner(tokens()[part], attribute_ids=ids[part], labels=labels[part]).loss
                    if scenario.get("penalty") and rank != 0:
                        loss = loss + (0.2 if rank else 0.1) * model.tables.fine[0].weight[3].square().sum()
                    scaler.scale(loss * len(part) / (4 if rank is None else 2)).backward()
            if "max_grad_norm" not in scenario:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            scaler.step(optimizer)
            scaler.update()
            runner.zero_grad()


def traffic(scenario, ids, rank):
    """Return every collective of the training steps, DDP's and FSDP2's included, with the bytes handed to it."""
    seen = []

    class Collectives(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if DTensor in types:
                return NotImplemented
            if "c10d" in operator.namespace:
                tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
                assert not any(tensor.is_sparse for tensor in tensors)
                seen.append([operator.overloadpacket.__name__, sum(tensor.nbytes for tensor in tensors)])
            return operator(*args, **(kwargs or {}))

    settings = {"fine_targets": ["layer.0.attention.self.query"], **scenario.get("model", {})}
    model = wrapped(attributes={"user": ids, "item": 3}, fresh=True, **settings).train()
    # Our own collectives run in a callback at the end of the backward pass, which dispatch modes do not follow.
    originals = {name: getattr(dist, name) for name in ("all_gather", "all_reduce")}

    def counted(name):
        def call(*args, **kwargs):
            seen.append([name, sum(leaf.nbytes for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))])
            return originals[name](*args, **kwargs)

        return call

    for name in originals:
        setattr(dist, name, counted(name))
    train(model, scenario, rank, Collectives)
    for name, original in originals.items():
        setattr(dist, name, original)
    return seen


def main(rank, folder):
    store = f"file://{folder / 'store'}"
    dist.init_process_group("gloo", store, rank=rank, world_size=2, timeout=datetime.timedelta(seconds=120))
    report = {"sharded": {}, "traffic": {}}
    for index, (name, scenario) in enumerate(SCENARIOS.items()):
        model = build(scenario)
        train(model, scenario, rank)
        report["sharded"][name] = [
            key for key, p in model.named_parameters() if isinstance(p, DTensor) and p.to_local().numel() < p.numel()
        ]
        model.save_pretrained(folder / str(index))
        dist.barrier()
        state = {k: t.full_tensor() if isinstance(t, DTensor) else t.clone() for k, t in model.state_dict().items()}
        save_file(state, folder / f"{index}-rank{rank}.safetensors")

        if scenario.get("fsdp") == "ignore":
            other = build(scenario)
            shard(other, "ignore")
            other.load_weights(folder / str(index))
            for key, tensor in other.state_dict().items():
                assert torch.equal(tensor.full_tensor() if isinstance(tensor, DTensor) else tensor, state[key])
        if scenario.get("fsdp") == "all":
            try:
                m2a.create_optimizer(model)
            except ValueError as error:
                report["refusal"] = str(error)

    for name in ("ddp", "ddp, optimiser first, projected", "fsdp"):
        report["traffic"][name] = [traffic(SCENARIOS[name], ids, rank) for ids in (1000, 1_000_000)]
    sharded_trainer.main(rank, folder)
    (folder / f"rank{rank}.json").write_text(json.dumps(report))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
