"""Supervised fine-tuning."""

import copy
from typing import Any

from m2a.trl.base import KeepsIds, check_model
from m2a.trl.batches import PACKED, id_columns, pack
from m2a.trl.compat import trl
from m2a.wrapper.model import M2AModel


class SFTTrainer(KeepsIds, trl.SFTTrainer):
    """`trl.SFTTrainer` for an `M2AModel`, with the same arguments. The data has a column for each attribute.

    With `packing` or `padding_free`, each sample keeps its own ids, and attends to no other.
    """

    def __init__(self, model: M2AModel, *args: Any, **kwargs: Any) -> None:
        check_model(model)
        tokens = model.config.get_text_config().vocab_size
        super().__init__(model, *args, **kwargs)
        is_new = self.args.chat_template_path and self._tokenizer.eos_token_id >= tokens
        if is_new and not model.backbone.get_output_embeddings().weight.requires_grad:
            raise ValueError(
                f"chat_template_path adds the end token {self._tokenizer.eos_token!r}, whose weights would stay "
                "untrained, so the model could not learn to stop. Load the model and its tokenizer again, and give a "
                ".jinja file that ends an answer with one of the backbone's own tokens"
            )

    def _prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, packing: bool, *others: Any, **kwargs: Any
    ) -> Any:
        row = next(iter(dataset))
        if PACKED in row:  # `evaluate` prepares again whatever it is given.
            return dataset
        if not (packing and self._has_ids):
            return super()._prepare_dataset(dataset, processing_class, args, packing, *others, **kwargs)
        if args.packing_strategy == "wrapped":
            raise ValueError(
                "packing_strategy is \"wrapped\", which lets one id's text attend to another's; "
                'use "bfd", or "bfd_split" to keep every token'
            )
        if args.max_length is None:
            raise ValueError("packing is set, but max_length is None; expected the length of a packed row")
        columns, whole = id_columns(self._m2a, row), copy.copy(args)
        whole.max_length, whole.shuffle_dataset = None, False
        dataset = super()._prepare_dataset(dataset, processing_class, whole, False, *others, **kwargs)
        with args.main_process_first(desc="packing"):
            return pack(dataset, columns, args)

    def _reject_skip_prepare_without_labels(self, datasets: Any, data_collator: Any) -> None:
        """TRL checks only for a collator of its own class."""
        super()._reject_skip_prepare_without_labels(datasets, getattr(data_collator, "collator", data_collator))
