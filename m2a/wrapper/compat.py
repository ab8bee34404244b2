"""Every private name of PyTorch, transformers and accelerate that the wrapper uses. Each has a test."""

import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

_CHECKPOINTING = ("_gradient_checkpointing_func", "checkpoint_fn")
_HOOK = -1  # PyTorch's own keys count up from 0.
_WRAPPERS = re.compile(r"(^|(?<=\.))(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)(\.|$)")


def plain_name(name: str) -> str:
    """Return a module's or a tensor's name without the parts that compiling, checkpointing and FSDP put into it."""
    return _WRAPPERS.sub("", name).removesuffix(".")


def preparing_for_fsdp() -> bool:
    """Tell whether accelerate is sharding a model. It moves it to `meta`, and restores it from its `state_dict()`."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "fsdp2_prepare_model":
        frame = frame.f_back
    return frame is not None


def caller_module() -> str:
    """Return the name of the module whose code called the function that asks."""
    return sys._getframe(2).f_globals.get("__name__", "")


def plain_class(module: nn.Module) -> type:
    """Return a module's class as it was before `fully_shard`."""
    return type(module).__mro__[getattr(type(module), "_orig_cls_mro_index", 0)]


def plain_state(module: nn.Module) -> dict[str, Any]:
    """Return what a copy of a module needs, without FSDP2's hooks and marks, or code that was compiled for it."""
    state = {}
    for name, value in module.__getstate__().items():
        if name.startswith(("__composable_api", "_is_fsdp_", "_fsdp_")):
            continue
        if name.startswith(("_forward_", "_state_dict_", "_load_state_dict_")) and isinstance(value, dict):
            homes = {key: getattr(getattr(hook, "hook", hook), "__module__", "") for key, hook in value.items()}
            value = type(value)({key: value[key] for key in value if not homes[key].startswith("torch.distributed.")})
        state[name] = value
    return state


def inside(module: nn.Module) -> nn.Module:
    """Return the module that compiling or checkpointing has wrapped, or else the module itself."""
    inner = [child for name, child in module._modules.items() if child is not None and not plain_name(name)]
    return inside(inner[0]) if inner else module


def stored_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's own parameters and persistent buffers."""
    buffers = {name: each for name, each in module._buffers.items() if name not in module._non_persistent_buffers_set}
    return {name: tensor for name, tensor in {**module._parameters, **buffers}.items() if tensor is not None}


def is_flattened(tensor: Tensor) -> bool:
    """FSDP1 leaves pieces of a flat buffer where the parameters were."""
    return hasattr(tensor, "_fsdp_flattened")


def was_loaded(tensor: Tensor) -> bool:
    """Tell whether `from_pretrained` read a tensor from the checkpoint. A copy of the tensor does not say."""
    return getattr(tensor, "_is_hf_initialized", False)


def forget_ties(model: nn.Module) -> None:
    """Keep transformers from tying this model's weights again, or leaving some out when it saves."""
    for module in model.modules():
        if "all_tied_weights_keys" in vars(module):
            vars(module).update(_tied_weights_keys=None, all_tied_weights_keys={})


def offload_hook(module: nn.Module) -> Any:
    """Return the hook with which accelerate loads a module's own weights for each call, or None."""
    hook = device_hook(module)
    return next((each for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)), None)


def execution_device(module: nn.Module) -> torch.device:
    """Return where a module's first parameter is when it is used."""
    owner = next(each for each in module.modules() if next(each.parameters(recurse=False), None) is not None)
    hook = offload_hook(owner)
    return next(owner.parameters()).device if hook is None else torch.device(hook.execution_device)


def stop_offloading(module: nn.Module) -> None:
    """Load a module's own offloaded weights, and leave them on the device where it runs."""
    if (hook := offload_hook(module)) is not None:
        hook.pre_forward(module)
        hook.offload = False


def uncompiled(module: Any) -> Any:
    return vars(module).get("_modules", {}).get("_orig_mod", module)


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """Return a module's own parameters, as they are now. Reading them as attributes takes several times as long."""
    return module._parameters


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def checkpointing_functions(model: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    """Yield each module that has one, with its name there. It runs at every training step, so it must be quick."""
    modules: list[Any] = [model]
    for module in modules:
        own = module.__dict__
        if own["_modules"] and "adapters" not in own["_modules"]:
            modules += [child for child in own["_modules"].values() if child is not None]
        if not own.keys().isdisjoint(_CHECKPOINTING):
            yield from ((module, name, own[name]) for name in _CHECKPOINTING if name in own)


def with_parameters(module: nn.Module, parameters: dict[str, Any]) -> nn.Module:
    """Return a shallow copy of the module that has these tensors for its own parameters."""
    view = object.__new__(type(module))
    view.__dict__.update(module.__dict__)
    view.__dict__["_parameters"] = parameters
    return view


def device_hook(module: nn.Module) -> Any:
    return vars(module).get("_hf_hook")


def own_forward(module: nn.Module) -> Any:
    """Return what `set_forward` set, if anything did."""
    return vars(module).get("_old_forward" if "_old_forward" in vars(module) else "forward")


def set_forward(module: nn.Module, forward: Callable[..., Any] | None) -> None:
    """Replace one module's `forward`, inside accelerate's hook if it has one. None restores its class's."""
    if "_old_forward" in vars(module):
        vars(module)["_old_forward"] = forward or type(module).forward.__get__(module)
    elif forward is None:
        del module.forward
    else:
        module.forward = forward


def use_one_gpu(training_arguments: Any) -> None:
    """Keep `Trainer` from DataParallel, as it does itself for a model that is spread over several GPUs."""
    training_arguments._n_gpu = 1


def input_hooks(backbone: Any) -> list[Any]:
    """Return the handles of the hooks that `enable_input_require_grads` added."""
    return getattr(backbone, "_require_grads_hooks", [])


def set_input_hooks(backbone: Any, handles: list[Any]) -> None:
    backbone._require_grads_hooks = handles


def writes_globals(block: nn.Module) -> bool:
    """The `kernels` package wraps Llama's attention in code that sets a global, and restores it."""
    return any(hasattr(module, "_kernel_funcs") for module in block.modules())


def with_side_effects(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo refuses any write to a global in a checkpointed region, even one that leaves nothing to repeat."""
    return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *args, **kwargs)


def set_hooks(module: nn.Module, before: Callable[..., Any], after: Callable[..., Any] | None = None) -> None:
    """Add a pre-hook that gets the keywords, and a hook that runs even after an error.

    Their key is the same in every module. Dynamo guards on it, so with PyTorch's keys no two blocks would look alike.
    """
    module._forward_pre_hooks[_HOOK], module._forward_pre_hooks_with_kwargs[_HOOK] = before, True
    if after is not None:
        module._forward_hooks[_HOOK], module._forward_hooks_always_called[_HOOK] = after, True


def remove_hooks(module: nn.Module) -> None:
    """Undo `set_hooks`."""
    before = (module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs)
    for hooks in (*before, module._forward_hooks, module._forward_hooks_always_called):
        hooks.pop(_HOOK, None)


def hooks_of(module: nn.Module) -> list[Any]:
    """Return what runs when a module is called, besides its class's `forward`."""
    kinds = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    hooks = [hook for kind in kinds for hook in kind.values()]
    return [*hooks, module.forward] if "forward" in vars(module) else hooks


def attention_of(config: Any) -> str:
    return str(config._attn_implementation)


def has_plain_attention(model: Any) -> bool:
    """A model that can use `scaled_dot_product_attention` does nothing special in its eager attention function."""
    return bool(model._supports_sdpa)


def remove_recorders(model: nn.Module) -> None:
    """Take out the hooks that transformers leaves on layers once it was asked for their outputs. It adds them anew."""
    for module in model.modules():
        vars(module).pop("_output_capturing_hooks_installed", None)
        for key, hook in list(module._forward_hooks.items()):
            if getattr(hook, "__name__", "") == "output_capturing_hook":
                del module._forward_hooks[key]


def is_compiled(module: nn.Module) -> bool:
    return uncompiled(module) is not module or module._compiled_call_impl is not None


class ConfigView:
    """Stands in one module for the config `viewed`, and may name another attention function."""

    viewed: Any

    def attention_now(self) -> str | None:
        raise NotImplementedError

    @property
    def _attn_implementation(self) -> Any:
        return self.attention_now() or self.viewed._attn_implementation

    def __getattr__(self, name: str) -> Any:
        if name == "viewed" or name.startswith("__"):  # A copy is asked for these before it has its state.
            raise AttributeError(name)
        return getattr(self.viewed, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.viewed, name, value)


class Privately:
    """The private names by which PyTorch asks a model something."""

    def _ignored_by_ddp(self) -> list[str]:
        raise NotImplementedError

    @property
    def _ddp_params_and_buffers_to_ignore(self) -> list[str]:
        return [f"{top}{name}" for name in self._ignored_by_ddp() for top in ("", "_orig_mod.")]

    def _replicate_for_data_parallel(self) -> Any:
        raise RuntimeError(
            "DataParallel cannot run an M2A model, because its replicas' rows would get no gradient. "
            "Launch with torchrun, or choose one GPU with CUDA_VISIBLE_DEVICES"
        )
