"""Measures of memory: what autograd keeps, and the most that tensors take at once."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor


def saved_bytes(forward: Callable[[], object], parameters: Sequence[Tensor]) -> int:
    """Return the bytes that a forward pass saves for its backward pass, parameters aside, each storage once."""
    saved = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    own = {parameter.untyped_storage().data_ptr() for parameter in parameters}
    return sum(storage.nbytes() for address, storage in saved.items() if address not in own)


def peak_bytes(step: Callable[[], object], device: torch.device) -> int:
    """Return the most bytes that PyTorch's allocator held during `step`, beyond what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))
