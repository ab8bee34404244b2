"""`m2a.load`, which knows a run folder as well as a saved model."""

import functools
import os
from pathlib import Path
from typing import Any

import torch

from m2a.data.writing import read_whole
from m2a.runs.folder import RUN_FILE
from m2a.wrapper import loading
from m2a.wrapper.model import M2AModel
from m2a.wrapper.saving import set_labels


@functools.wraps(loading.load, assigned=["__doc__"])  # `help` shows that function's arguments.
def load(name: str | os.PathLike[str], **options: Any) -> M2AModel:
    folder = Path(name, options.get("subfolder") or "")

    def read() -> M2AModel:
        if not (folder / RUN_FILE).is_file():
            return loading.load(name, **options)
        from m2a.runs.description import RunDescription  # It needs pandas, which a saved model does not.

        # In the first release's folders, only this file has the classes' names and the backbone's whole path.
        saved = RunDescription.read(folder)
        located: dict[str, Any] = options | {"backbone": options.get("backbone") or saved.settings.model}
        if saved.settings.load_in_4bit and "quantization_config" not in options:
            from m2a.runs.backbone import four_bits

            located["quantization_config"] = four_bits(
                dtype if isinstance(dtype := options.get("dtype"), torch.dtype) else None
            )
        model = loading.load(name, **located)
        if saved.labels.names:
            set_labels(model.config, list(saved.labels.names))
        return model

    return read_whole(folder, RUN_FILE, read)
