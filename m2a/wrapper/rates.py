"""The learning rates of the ids' rows, by storage. The command line reads them, so PyTorch is not imported here."""

from collections.abc import Mapping

# Chosen on dev data (docs/accuracy.md). A row is seen rarely, so it needs larger steps; at three times these rates,
# rows overfit in a second epoch.
TABLE_LR = {"table": 3e-3, "projected": 3e-2}
BIAS_LR = 5e-2
# For a few rows and a short fit: a task's row, the demo's raters, or new ids of a run that has no rate of its own.
QUICK_TABLE_LR = {"table": 8e-3, "projected": 1e-1}


def default_table_lr(lr: float, fine_kind: str, storage: str, rates: Mapping[str, float] = TABLE_LR) -> float:
    """A LoRA for each id learns at the shared one's rate."""
    return lr if fine_kind == "lora" else rates[storage]
