"""Supervised fine-tuning."""

import copy
from typing import Any

from m2a.trl.base import KeepsIds
from m2a.trl.batches import PACKED, id_columns, pack
from m2a.trl.compat import trl


class SFTTrainer(KeepsIds, trl.SFTTrainer):
    """`trl.SFTTrainer` for an `M2AModel`, with the same arguments. The data has a column for each attribute.

    With `packing` or `padding_free`, each sample keeps its own ids, and attends to no other.
    """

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
