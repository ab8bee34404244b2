"""The methods by which a wrapped model is saved, loaded, merged and exported."""

import os
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from m2a.wrapper import checkpoint, hub, merging, peft_folders, resuming, saving, to_peft, weights, wrapping
from m2a.wrapper.checkpoint import Checkpoint, Description, Frozen
from m2a.wrapper.compat import plain_name, preparing_for_fsdp, uncompiled
from m2a.wrapper.config import M2AConfig
from m2a.wrapper.from_peft import is_peft
from m2a.wrapper.id_names import IdNames
from m2a.wrapper.origin import Origin, is_first_rank
from m2a.wrapper.parts import Parts
from m2a.wrapper.pretrained import name_of
from m2a.wrapper.structure import is_under
from m2a.wrapper.targets import find_head

_NOT_GIVEN: Any = object()


class Persistence(Parts):
    def __init__(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        if is_peft(model):
            raise TypeError("the model is a PeftModel; give that to get_m2a_model, or use its plain backbone")
        super().__init__(model, *args, **kwargs)
        # What the settings train, and whatever else has been saved or loaded as trained.
        self._saved = set(self._trained)
        self._origin = Origin(self, self._trained)
        self._backbone_name = name_of(model)
        self.register_load_state_dict_pre_hook(Persistence._before_loading)
        self.register_load_state_dict_post_hook(Persistence._after_loading)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """As for any module, but without the frozen backbone, so that no trainer's checkpoint holds it."""
        state = super().state_dict(*args, **kwargs)
        prefix, kept = kwargs.get("prefix", ""), self._kept()
        if preparing_for_fsdp():
            self._origin.hold(self, kept)
            return state
        for key in [key for key in state if key.startswith(prefix) and plain_name(key[len(prefix) :]) not in kept]:
            del state[key]
        return state

    def save_pretrained(  # type: ignore[override]
        self,
        folder: str | os.PathLike[str],
        *,
        state_dict: Mapping[str, Tensor] | None = _NOT_GIVEN,
        is_main_process: bool | None = None,
        safe_serialization: Any = None,
        max_shard_size: Any = None,
        save_function: Any = None,
    ) -> None:
        """Save the settings, the id names, all that trains, and what else the backbone's checkpoint would not give.

        If this is cut short, the previous save still loads. Under FSDP2 every rank must call it, unless `state_dict` is
        already gathered. Rank 0 writes, unless `is_main_process` says otherwise.

        Args:
            state_dict: the tensors to save. If it is passed at all, as by `Trainer`, the folder also gets the
                `model.safetensors` from which `Trainer` resumes.
            safe_serialization, max_shard_size, save_function: passed by other libraries, and ignored
        """
        gathered = state_dict is not None and state_dict is not _NOT_GIVEN
        state = state_dict if gathered and state_dict is not None else self.state_dict()
        kept = self._kept()
        named = {plain_name(key).removeprefix("module."): tensor for key, tensor in state.items()}
        tensors = {name: weights.whole(tensor) for name, tensor in named.items() if name in kept}
        writes = is_first_rank() if is_main_process is None else is_main_process
        frozen = self._origin.frozen(self, kept, every_rank=not gathered, writes=writes)
        if not writes:
            return
        saving.check_tensors(self, tensors, {}, self._trained)
        slots = weights.slots(self, aliases=True)
        tensors |= {name: slots[name].read() for name in tensors if tensors[name].is_meta and slots[name].offloaded}

        removed = {attribute: sorted(numbers) for attribute, numbers in self._names.removed.items()}
        description = Description(
            self.m2a_config,
            removed,
            self._backbone_name,
            saving.labels_of(uncompiled(self.backbone), self._plan.head),
            self._plan.targets,
            self._plan.head,
            saving.describe_base(self, self._origin, kept | {name for name in frozen if frozen[name].rows is None}),
        )
        saved = Checkpoint(description, saving.without_removed(tensors, self.tables, removed), frozen)
        checkpoint.write(Path(folder), saved, for_trainer=state_dict is not _NOT_GIVEN)

    def push_to_hub(self, repo_id: str, *, max_shard_size: Any = None, **options: Any) -> Any:  # type: ignore[override]
        """Send what `save_pretrained` writes, the ids' names included, and a model card. Rank 0 sends.

        Args:
            options: `private`, `token`, `revision`, `create_pr`, `tags`, `commit_message` and `commit_description`
        """
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder)
            return hub.push(Path(folder), repo_id, **options) if is_first_rank() else None

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls,
        model: nn.Module,
        folder: str | os.PathLike[str],
        *,
        backend: str = "auto",
        host_tables: bool = False,
        mmap: bool = False,
        **options: Any,
    ) -> Self:
        """Wrap a fresh backbone and load what `save_pretrained` wrote. The result is in evaluation mode.

        The backbone gets the saved token ids, `problem_type` and generation config, except where you have changed them.
        If its frozen weights or other settings differ from those of training, you get a warning.

        Args:
            folder: or the name of a repository on the Hub
            mmap: leave the tables in the file, and read only the rows that are used, so their checksum is not checked.
                The file never changes.
            options: for the Hub: `revision`, `subfolder`, `token`, `cache_dir`, `local_files_only`, `force_download`
        """
        _check_plain(model)
        saved = checkpoint.read(hub.locate(folder, **options), check_tables=not mmap)
        targets, head = saving.prepare(uncompiled(model), saved.description)
        private = {"_empty_tables": mmap, "_targets": targets, "_head": head}
        wrapped = cls(model, saved.description.config, backend=backend, host_tables=host_tables or mmap, **private)
        try:
            wrapped._load(saved)
        except ValueError:
            wrapping.unwrap(uncompiled(model))
            raise
        return wrapped.eval()

    @classmethod
    def from_peft(
        cls,
        model: nn.Module,
        folders: Mapping[str, Mapping[Any, str | os.PathLike[str]]],
        *,
        backend: str = "auto",
        host_tables: bool = False,
        allow_other_backbone: bool = False,
        **settings: Any,
    ) -> Self:
        """Wrap a fresh backbone, with a PEFT LoRA for each id of one attribute. The result is in evaluation mode.

        Ranks and layers that an id's folder lacks are zeros, which never train. `lora_dropout` is not read, so pass
        `dropout`.

        Args:
            folders: such as `{"user": {"ann": "loras/ann", "bo": "loras/bo"}}`. Ranks, scales and layers may differ.
            allow_other_backbone: go on though the folders name another backbone
            settings: for `M2AConfig.independent`
        """
        _check_plain(model)
        loras = peft_folders.read(uncompiled(model), folders, allow_other_backbone=allow_other_backbone)
        wrapped = cls(model, loras.config(settings), backend=backend, host_tables=host_tables)
        try:
            loras.copy_with(wrapped._set_lora)
        except ValueError:
            wrapping.unwrap(uncompiled(model))
            raise
        return wrapped.eval()

    def load_weights(self, folder: str | os.PathLike[str]) -> None:
        """Load what `save_pretrained` wrote into this model's parameters, in place. The ids must be the same."""
        saved = checkpoint.read(Path(folder))
        resuming.check_same_ids(saved.description, self.m2a_config)
        scales = checkpoint.scales_of(saved.description.config)
        resuming.check_same_meaning(saved.tensors, scales, self._trained, self.m2a_config)
        self._load(saved)

    @torch.no_grad()
    def merge(self, attribute_ids: Tensor | Mapping[str, Any] | None = None) -> Any:
        """Return a plain copy of the backbone with one row of ids, or else the general view, in its weights.

        Under FSDP2 every rank must call it, and gets the whole model.
        """
        return merging.merge(self.backbone, self._view(attribute_ids), self._plan.head)

    def export_peft(
        self, folder: str | os.PathLike[str], attribute_ids: Tensor | Mapping[str, Any] | None = None
    ) -> None:
        """Write one row of ids, or else the general view, as a LoRA for `peft.PeftModel.from_pretrained`.

        It is exact, has the least rank that all its layers fit, and holds a classifier's head and logit bias. A name
        that the model does not have is refused. Under FSDP2 every rank must call it, and a frozen head is left out even
        if the backbone's checkpoint lacks it.
        """
        view, config = self._view(attribute_ids), self.m2a_config
        to_peft.check_ids(attribute_ids, self._names)
        if attribute_ids is not None:
            to_peft.check_folder(Path(folder))
        backbone, sharded, kept = uncompiled(self.backbone), weights.has_shards(self), self._kept()
        writes = is_first_rank() or not sharded
        frozen = set(self._origin.frozen(self, kept, every_rank=True, writes=writes))
        # A head that never trained may still have been drawn at random. Sharded, only one rank would know of it.
        head = [] if sharded else [f"backbone.{path}" for path in find_head(backbone, M2AConfig())]
        kept |= {name for name in frozen if is_under(name, head)}
        changed = {name.removeprefix("backbone.") for name in kept}
        settings, tensors = to_peft.lora_of(backbone, config, view, self._plan.head, changed)
        if writes:
            to_peft.write(Path(folder), settings, tensors)
        to_peft.warn_of_limits(settings, config, backbone)
        if frozen := frozen - kept:
            warnings.warn(
                f"{min(frozen)} is not as in the backbone's checkpoint, and a LoRA cannot hold it. "
                "Load the export on a backbone that has the same values, or use merge()",
                stacklevel=2,
            )

    def _kept(self) -> set[str]:
        """Return the names in `state_dict`. What was seen unfrozen may have trained, so it stays among them."""
        self._saved |= {plain_name(name) for name, each in self.named_parameters() if each.requires_grad}
        return set(self._saved)

    def _train_only(self, names: set[str]) -> None:
        if "_saved" in vars(self):
            self._kept()
        super()._train_only(names)

    def _load(self, saved: Checkpoint) -> None:
        self._reshard()
        needed = saving.required(self._trained, self._plan.head, saved.description, saved.tensors)
        saving.check_tensors(self, saved.tensors, saved.frozen, needed)
        saving.copy_into(self, {name: Frozen(tensor, None) for name, tensor in saved.tensors.items()} | saved.frozen)
        self._saved |= saved.tensors.keys()
        self._origin.note_restored(saved.frozen)
        self._set_names(IdNames(self.m2a_config, saved.description.removed_ids))
        saving.restore_base(self, self._origin, saved.description)

    def _before_loading(self, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """Take from a `Trainer`'s `model.safetensors` what is no parameter, and rename the rest as wrappers ask."""
        keys = {plain_name(key): key for key in nn.Module.state_dict(self)}
        frozen = checkpoint.take_frozen(state, prefix)
        saving.check_tensors(self, {}, frozen, ())
        names, scales = checkpoint.take_notes(state, prefix)
        given = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
        if names is None or list(names) == list(self.m2a_config.attributes):  # Or else `match_rows` has the cause.
            resuming.check_same_meaning(given, scales, self._trained, self.m2a_config)
        if names is not None:
            resuming.match_rows(state, prefix, names, self.m2a_config.attributes, self.tables)
        elif self.tables.of() and weights.has_shards(self) and not preparing_for_fsdp():
            warnings.warn(
                "this state has no id names or scales, as FSDP's files have none, so rows are taken by position. "
                "Resume with the same settings and the ids in the same order, or use M2ATrainer, which checks",
                stacklevel=2,
            )
        saving.copy_into(self, frozen)
        slots = weights.slots(self, aliases=True)
        weights.stop_offloading(uncompiled(self.backbone), [slots[name] for name in slots if prefix + name in state])
        self._origin.note_restored(frozen)
        for key in [key for key in state if key.startswith(prefix)]:
            if (name := plain_name(key[len(prefix) :])) in keys:
                state[prefix + keys[name]] = state.pop(key)

    def _after_loading(self, result: Any) -> None:
        """`state_dict` leaves the frozen backbone out, so `load_state_dict` must not report it as missing."""
        frozen = set(map(plain_name, nn.Module.state_dict(self))) - self._kept()

        def is_frozen(key: str) -> bool:
            """The key has a prefix if the model is inside another module."""
            parts = plain_name(key).split(".")
            return any(".".join(parts[start:]) in frozen for start in range(len(parts)))

        result.missing_keys[:] = [key for key in result.missing_keys if not is_frozen(key)]


def _check_plain(model: Any) -> None:
    if not isinstance(model, nn.Module) or not hasattr(model, "config") or is_peft(model):
        raise TypeError(f"the model is a {type(model).__name__}; expected a plain backbone. m2a.load builds one")
