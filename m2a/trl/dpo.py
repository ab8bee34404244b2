"""Direct preference optimisation, against the model as it stood at the start."""

import logging
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from m2a.trl.base import ComparesPairs, as_in_training, check_model
from m2a.trl.compat import hash_module, trl, unprepare
from m2a.wrapper.checkpoint import TRAINER_NAME
from m2a.wrapper.model import M2AModel
from m2a.wrapper.weights import plain_copy
from m2a.wrapper.wrapping import is_quantised

logger = logging.getLogger("m2a")

_FOLDER = "reference"
_PRECOMPUTED = ("ref_chosen_logps", "ref_rejected_logps")


class DPOTrainer(ComparesPairs, trl.DPOTrainer):
    """`trl.DPOTrainer` for an `M2AModel`, with the same arguments. The data has a column for each attribute.

    Without a `ref_model`, the reference is the model as it is when the trainer is made. It shares the frozen weights,
    and every checkpoint holds it, so a resumed run has the same one. Your own `ref_model` is not saved.

    `hide_rate` hides an id from both answers of a pair or from neither, in the reference too. An unknown id always
    takes the general module, whatever `model.unknown` is.
    """

    def __init__(self, model: M2AModel, ref_model: Any = None, args: Any = None, *others: Any, **kwargs: Any) -> None:
        check_model(model)
        self._owns_reference = ref_model is None
        self._reference_hash: str | None = None
        if ref_model is None:
            ref_model = _frozen_copy(model)
        elif isinstance(ref_model, M2AModel) and ref_model is not model:
            _check_same_ids(ref_model, model)
            unprepare(ref_model)
        self._reference = ref_model.eval()
        super().__init__(model, ref_model, args, *others, **kwargs)
        if self._owns_reference and self.pop_callback(trl.SyncRefModelCallback):
            self.add_callback(_Sync(self.ref_model, self.accelerator))

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        with as_in_training(self._reference):
            return super().compute_loss(*args, **kwargs)

    # Precomputed log-probabilities

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        """TRL names its cache after the reference's `state_dict`, which lacks the backbone and the ids' names."""
        reference = self._reference
        if isinstance(reference, M2AModel):
            parts = (hash_module(each) for each in (reference.backbone, reference.tables))
            self._reference_hash = self._reference_hash or repr((*parts, reference.m2a_config))
            self._precompute_model_hash = self._reference_hash
        with as_in_training(reference):
            return super()._precompute_ref_logps(*args, **kwargs)

    def _with_ids(self, inputs: dict[str, Any], ids: Tensor) -> dict[str, Any]:
        """What was precomputed holds for a pair's own ids, so the reference scores the other pairs now."""
        changed = (ids != inputs["attribute_ids"]).flatten(1).any(1)
        inputs = super()._with_ids(inputs, ids)
        if self.precompute_ref_logps and changed.any():
            rows = {name: value[changed] for name, value in inputs.items() if name not in _PRECOMPUTED}
            for name, values in zip(_PRECOMPUTED, self.compute_ref_log_probs(self.ref_model, rows), strict=True):
                inputs[name] = inputs[name].masked_scatter(changed.chunk(2)[0], values.to(inputs[name]))
        return inputs

    # Checkpoints

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if self._owns_reference and self.args.should_save:
            folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}", _FOLDER)
            self._reference.save_pretrained(folder, state_dict=None, is_main_process=True)
        super()._save_checkpoint(model, trial)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        path = Path(resume_from_checkpoint, _FOLDER, TRAINER_NAME)
        if self._owns_reference and not path.is_file():
            raise ValueError(
                f"{resume_from_checkpoint} holds no reference model, so DPO would go on against another; "
                "pass the ref_model with which that run began"
            )
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        if not self._owns_reference:
            return
        before = hash_module(self._reference)
        self._reference.load_state_dict(load_file(path))
        if self.precompute_ref_logps and hash_module(self._reference) != before:
            self.precompute_ref_logps: bool = False
            logger.warning(
                "The reference's log-probabilities were precomputed from another model than the one with which this "
                "run began, so they are computed at each step. To avoid that, give the trainer the model in %s",
                path.parent,
            )


class _Sync(trl.SyncRefModelCallback):
    """TRL's own would spoil the weights that the reference shares with the model."""

    @staticmethod
    def sync_target_model(model: nn.Module, target_model: nn.Module, alpha: float) -> None:
        for target, source in zip(target_model.parameters(), model.parameters(), strict=True):
            if target is not source:
                target.data.lerp_(source.data, alpha)


def _frozen_copy(model: M2AModel) -> M2AModel:
    """Copy all that a checkpoint would hold. A quantised layer keeps state beside its weight, so it is shared whole."""
    own = set(map(id, model.state_dict(keep_vars=True).values()))
    shared: list[Any] = [parameter for parameter in model.parameters() if id(parameter) not in own]
    shared += [module for module in model.modules() if any(map(is_quantised, module.parameters(recurse=False)))]
    reference = plain_copy(model, shared=shared)
    unprepare(reference)
    vars(reference).pop("forward", None)  # An earlier trainer's would call the original.
    return reference.requires_grad_(False)


def _check_same_ids(reference: M2AModel, model: M2AModel) -> None:
    theirs, ours = (list(each.m2a_config.attributes.items()) for each in (reference, model))
    if theirs and theirs != ours:
        raise ValueError(
            f"ref_model's ids ({reference.m2a_config.counts}) differ from the model's ({model.m2a_config.counts}) in "
            "number, name or order; give both the same, or leave ref_model out"
        )
