"""What Inductor makes of a block: its dropout masks, its operators and what it saves for the backward pass."""

import functools

import pytest
import torch
from support.compiled_blocks import EVERYWHERE, batch, only, pair, step, use_compiler, with_dropout
from support.wrapped_models import assert_same

from m2a.bench.memory import saved_bytes

exhaustive = pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("family", "task"), [("bert", "classification"), pytest.param("llama", "clm", marks=exhaustive)]
)
def test_inductor_draws_the_same_masks_saves_less_and_changes_no_setting(monkeypatch, family, task):
    from torch._dynamo import config as dynamo
    from torch._functorch import config as autograd
    from torch._inductor import config as inductor

    use_compiler(monkeypatch, "inductor")
    before = [config.get_config_copy() for config in (dynamo, autograd, inductor, torch.compiler.config)]
    fast, plain = (with_dropout(family, task, coarse_targets="all-linear") for _ in range(2))
    only(fast, "blocks")
    given = batch(fast, 4, 9)
    expected = step(plain, given)
    # A key's bias has no effect, and in some runs neither has a part of its adapter. Their gradients are noise.
    assert_same(*(torch.cat([g.flatten() for g in each.values()]) for each in (step(fast, given), expected)))
    with torch.compiler.set_stance("fail_on_recompile"):
        given = batch(fast, 3, 5)
        sizes = [saved_bytes(functools.partial(model, **given), list(model.parameters())) for model in (fast, plain)]
        assert sizes[0] < 0.8 * sizes[1]
        loss, weight = fast(**given).loss, next(p for name, p in fast.named_parameters() if "coarse_a" in name)
        assert torch.equal(*(torch.autograd.grad(loss, weight, retain_graph=True)[0] for _ in range(2)))
        with torch.autograd.profiler.profile() as profile:
            step(fast, given)
        called = {event.name for event in profile.function_events if event.name.startswith("m2a::")}
        assert called == {"m2a::bare_forward", "m2a::bare_backward"}
    assert [config.get_config_copy() for config in (dynamo, autograd, inductor, torch.compiler.config)] == before


@exhaustive
def test_no_output_of_a_norm_or_an_activation_is_saved(monkeypatch):
    use_compiler(monkeypatch, "inductor")
    fast = pair(dtype=torch.bfloat16, **EVERYWHERE)[0]
    widths = []

    def note(tensor):
        if tensor.numel() % 55 == 0 and tensor.dtype == torch.bfloat16:
            widths.append(tensor.numel() // 55)
        return tensor

    step(fast, batch(fast))
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        fast(**batch(fast, 5, 11))
    # In each of two blocks: gate and up; and the two norms' inputs, the query and attention's output.
    assert widths.count(40) == 2 * 2 and widths.count(24) <= 2 * 4 + 1
