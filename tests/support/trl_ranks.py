"""Packed SFT, then DPO and its resumption, as one of two ranks or in one process with twice the batch."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import trl
from safetensors.torch import save_file
from support.trl_runs import STEPS, losses, named, pairs, tokenizer
from support.wrapped_models import snapshot

import m2a


def train(model, folder, ranks):
    before = snapshot(model)
    settings = STEPS | {"gradient_accumulation_steps": 1, "ddp_backend": "gloo" if ranks > 1 else None}
    packed = {"packing": True, "max_length": 19, "per_device_train_batch_size": 2 // ranks}  # It gives two rows.
    arguments, data = trl.SFTConfig(folder, **settings | packed), pairs().rename_column("chosen", "completion")
    m2a.trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer()).train()

    settings |= {"per_device_train_batch_size": 6 // ranks, "save_strategy": "steps", "save_steps": 1}
    for checkpoint in (None, str(folder / "checkpoint-1")):
        arguments = trl.DPOConfig(folder, **settings)
        dpo = m2a.trl.DPOTrainer(model, args=arguments, train_dataset=pairs(), processing_class=tokenizer())
        dpo.train(checkpoint)
        assert isinstance(dpo.model_wrapped, torch.nn.parallel.DistributedDataParallel) == (ranks > 1)
    return {name: t - before[name] for name, t in snapshot(model).items()} | {"losses": torch.tensor(losses(dpo))}


if __name__ == "__main__":
    rank, folder = sys.argv[1], Path(sys.argv[2])
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    dist.init_process_group("gloo", init_method=f"file://{folder / 'store'}", rank=int(rank), world_size=2)
    save_file(train(named(), folder / "ranks", 2), folder / f"rank{rank}.safetensors")
    dist.barrier()
    dist.destroy_process_group()
