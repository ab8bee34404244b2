"""Find what others have put into a stack of layers, and may need the batch's rows. It can come at any time."""

import inspect
from typing import Any

import torch.nn.functional as F
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from m2a.wrapper.compat import attention_of, children_of, hooks_of
from m2a.wrapper.layers import AdaptedLayer
from m2a_kernels.compat import is_hooked

# Their hooks move weights, cast, offload, ask for gradients, or record what is given its padding back later.
_INDIFFERENT = (
    *("m2a.", "torch.distributed.fsdp.", "deepspeed.runtime.zero.", "trl."),
    *("transformers.modeling_utils", "transformers.utils.output_capturing"),
)


def foreign_code(stack: Any) -> str | None:
    """Return why the stack must get its batch as it is, or None. This runs for every call, so it must be quick."""
    function = ALL_ATTENTION_FUNCTIONS.get(attention_of(stack.config))
    stock = function is None or _home(function).startswith("transformers.")
    if not stock or not inspect.isbuiltin(F.scaled_dot_product_attention):  # Sequence parallelism replaces them.
        return "its attention function is not one of transformers' own"
    modules = [stack]
    for module in modules:
        if module is None:
            continue
        if is_hooked(module) and (home := _foreign_hook(module)) is not None:
            return f"its {type(module).__name__} has a hook from {home}, which may need the batch's rows"
        children = children_of(module)
        modules += [children["base"]] if type(module) is AdaptedLayer else children.values()
    return None


def _foreign_hook(module: nn.Module) -> str | None:
    """A hook that reads `output[:, 0]`, or scales noise by a row's length, would be wrong with no error."""
    homes = (_home(hook) for hook in hooks_of(module) if hook is not vars(module).get("forward"))
    return next((home for home in homes if not home.startswith(_INDIFFERENT)), None)


def _home(function: Any) -> str:
    return str(getattr(getattr(function, "func", function), "__module__", None))
