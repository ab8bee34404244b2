"""One compiled block serves all layers, in training only, and gives what eager code gives."""

import copy
import functools
import gc
import pickle
import weakref

import pytest
import torch
import transformers
from support.compiled_blocks import (
    EVERYWHERE,
    assert_same_step,
    batch,
    compiled_calls,
    graphs,
    layers,
    only,
    pair,
    step,
    use_compiler,
)
from support.tiny_models import randomise, tiny_model, tokens
from support.wrapped_models import ATTRIBUTES, IDS, assert_same, gradients, wrapped
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import m2a
from m2a.speed.blocks import compat

exhaustive = pytest.mark.exhaustive


@pytest.fixture(autouse=True)
def counting(monkeypatch):
    use_compiler(monkeypatch, "m2a_counting")


@pytest.fixture(scope="module")
def compiled():
    """Tests share it, since tracing takes seconds. Each leaves it as it was."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_compiler(monkeypatch, "m2a_counting")
        fast, plain = pair(coarse_targets="all-linear")
        assert_same_step(fast, plain, 4, 4)  # Sizes that are equal by chance must not be tied.
        assert len(graphs) == 1
    return fast, plain


def test_new_sizes_need_no_new_compilation(compiled):
    for rows, length in [(3, 9), (6, 6), (2, 24)]:
        assert compiled_calls(functools.partial(assert_same_step, *compiled, rows, length)) == 2
    assert not graphs


def test_all_but_training_stays_eager(compiled):
    def others(model):
        found = {"cached": model(**batch(model), use_cache=True).logits}
        with model.disable_adapter():
            found["disabled"] = model(tokens()).logits
        with model.use_ids(IDS):
            found["backbone"] = model.backbone(tokens(), use_cache=False).logits
        with torch.no_grad():
            found["no_grad"] = model(**batch(model)).logits
        found["generated"] = model.generate(tokens(), attribute_ids=IDS, max_new_tokens=2, do_sample=False)
        found["evaluated"] = model.eval()(**batch(model)).logits
        model.train()
        return found

    assert compiled_calls(lambda: assert_same(*map(others, compiled))) == 0
    assert not graphs


def test_a_hook_that_comes_later_is_run(compiled, caplog):
    hooks = [layers(model)[1].mlp.register_forward_hook(lambda module, args, y: 2 * y) for model in compiled]
    try:
        assert compiled_calls(lambda: assert_same_step(*compiled)) == 1
    finally:
        for hook in hooks:
            hook.remove()
    assert "its LlamaMLP has a hook" in caplog.text
    assert compiled_calls(lambda: assert_same_step(*compiled)) == 2


def test_outputs_that_an_evaluation_asked_for_do_not_end_compiling(compiled):
    fast, plain = compiled
    for _ in range(2):
        assert len(fast.eval()(**batch(fast), output_hidden_states=True).hidden_states) == 3
        assert compiled_calls(lambda: assert_same_step(fast.train(), plain)) == 2
    assert not graphs


def test_the_backward_pass_stops_above_frozen_blocks(compiled):
    needed, trained = [], [p for model in compiled for p in layers(model)[0].parameters() if p.requires_grad]
    trained += [p for model in compiled for p in model.tables.parameters() if p.requires_grad]
    hook = layers(compiled[0])[0].register_forward_hook(lambda module, args, y: needed.append(y.requires_grad))
    for parameter in trained:
        parameter.requires_grad_(False)
    try:
        assert compiled_calls(lambda: assert_same_step(*compiled)) == 1
    finally:
        hook.remove()
        for parameter in trained:
            parameter.requires_grad_(True)
    assert needed == [False]


def test_switching_the_compiler_off_is_obeyed():
    fast, plain = pair()
    with torch._dynamo.config.patch(disable=True):
        assert compiled_calls(lambda: assert_same_step(fast, plain)) == 0
        assert "switched off" in only(plain, "blocks")["blocks"].detail


def test_a_later_call_repeats_the_report_and_takes_parts_out():
    fast, plain = (wrapped("llama", "clm", **EVERYWHERE).train() for _ in range(2))
    first, second = m2a.speed_up(fast), m2a.speed_up(fast)
    assert all(second[name].applied and first[name].detail in second[name].detail for name in first)
    assert not any(outcome.applied for outcome in only(fast).values())
    given = batch(fast) | {"attention_mask": (torch.arange(7) < 5).expand(4, -1)}
    given["labels"] = given["labels"].where(given["attention_mask"], -100)
    assert torch.equal(fast(**given).logits, plain(**given).logits) and not graphs
    assert m2a.speed_up(fast) == first


@pytest.mark.parametrize("kind", ["wrapper", "reentrant wrapper", "function"])
def test_a_checkpoint_around_the_block_recomputes_it_with_its_own_ids(compiled, kind):
    class Checkpointed(torch.nn.Module):
        def __init__(self, block):
            super().__init__()
            self.block = block

        def forward(self, *args, **kwargs):
            return checkpoint(self.block, *args, use_reentrant=False, **kwargs)

    def two_passes(model):
        model.zero_grad()
        inputs = model.backbone.model.embed_tokens(tokens()).requires_grad_()
        calls = [model(inputs_embeds=inputs, labels=tokens(), attribute_ids=ids) for ids in (IDS, IDS.flip(0))]
        (calls[0].loss + 2 * calls[1].loss).backward()

    fast, plain = compiled
    way = CheckpointImpl.REENTRANT if "reentrant" in kind else CheckpointImpl.NO_REENTRANT
    blocks = list(layers(fast))
    try:
        for index, block in enumerate(blocks):
            layers(fast)[index] = Checkpointed(block) if kind == "function" else checkpoint_wrapper(block, way)
        assert compiled_calls(lambda: two_passes(fast)) == (4 if "reentrant" in kind else 8)
    finally:
        for index, block in enumerate(blocks):
            layers(fast)[index] = block
    two_passes(plain)
    assert_same(gradients(fast), gradients(plain))
    assert not graphs


def test_saving_and_merging_leave_no_trace(compiled, tmp_path):
    fast, plain = compiled
    assert fast.state_dict().keys() == plain.state_dict().keys()
    fast.save_pretrained(tmp_path)
    loaded = m2a.M2AModel.from_pretrained(tiny_model("llama", "clm"), tmp_path)
    expected = plain(tokens(), attribute_ids=IDS[:1].expand(4, -1)).logits
    assert_same(loaded(tokens(), attribute_ids=IDS[:1].expand(4, -1)).logits, expected)
    merged = fast.merge(attribute_ids=IDS[0])
    assert not any({"forward", "group", "_m2a_shortcuts"} & vars(module).keys() for module in merged.modules())
    assert_same(merged(tokens()).logits, expected, 1e-4)
    assert compiled_calls(lambda: assert_same_step(fast, plain)) == 2


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, pytest.param(lambda model: pickle.loads(pickle.dumps(model)), marks=exhaustive)]
)
def test_a_copy_trains_by_itself_and_takes_new_ids(compiled, duplicate):
    compiled[0].zero_grad()
    fast, plain = (randomise(duplicate(model), seed=5) for model in compiled)
    assert_same_step(fast, plain)
    for model in (fast, plain):
        model.add_ids(user=2)
    new = torch.tensor([[6, 0], [5, -1], [6, 1], [0, 0]])
    assert compiled_calls(lambda: assert_same_step(fast, plain, attribute_ids=new)) == 2
    assert len(graphs) == 1 and all(p.grad is None for p in layers(compiled[0]).parameters())


@pytest.mark.parametrize(
    ("family", "task", "compiler"),
    [
        ("llama", "clm", "m2a_counting"),
        pytest.param("llama", "clm", "inductor", marks=exhaustive),
        pytest.param("llama", "clm", "m2a_counting_aot", marks=exhaustive),
        pytest.param("bert", "classification", "m2a_counting_aot", marks=exhaustive),
    ],
)
def test_packed_batches_of_all_kinds_share_one_compilation(monkeypatch, caplog, family, task, compiler):
    def padded(lengths):
        given = batch(fast, len(lengths), max(lengths))
        real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        labels = given["labels"].where(real, -100) if task == "clm" else given["labels"]
        return given | {"attention_mask": real.long(), "labels": labels}

    def in_one_row(lengths):
        positions = torch.cat([torch.arange(length) for length in lengths])[None]
        row = tokens(1, sum(lengths))
        given = {"input_ids": row, "labels": row.where(positions > 0, -100), "position_ids": positions}
        return batch(fast, len(lengths)) | given

    use_compiler(monkeypatch, compiler)
    fast, plain = pair(family, task, ("projections", "packing", "blocks"), **EVERYWHERE)
    # Each adapter meets a row of three tokens or more. From shorter ones, a query's gradient is rounding alone.
    batches = [padded(lengths) for lengths in ([4, 3, 3, 3], [9, 1, 4, 9, 2], [5, 5], [2, 30, 17, 8])]
    batches += [in_one_row([4, 2, 6]), in_one_row([3, 3])] if task == "clm" else []
    for number, given in enumerate(batches):
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            check = functools.partial(lambda given: assert_same(step(fast, given), step(plain, given)), given)
            assert compiled_calls(check) == 2
    assert "speed_up" not in caplog.text
    assert ["attention_forward" in graph.code for graph in graphs] == [True] * (compiler != "inductor")


def test_no_cycle_keeps_the_weights_alive():
    fast = pair(**EVERYWHERE)[0]
    weight = weakref.ref(layers(fast)[0].mlp.up_proj.weight)
    gc.disable()
    try:
        del fast
        assert weight() is None
    finally:
        gc.enable()


def test_a_failure_to_compile_is_told_once_and_training_goes_on(monkeypatch, caplog):
    use_compiler(monkeypatch, "m2a_failing")
    fast, plain = pair("gpt2", attributes={}, coarse_targets=["c_fc"])
    for length in (7, 9):
        assert_same_step(fast, plain, 4, length)
    assert len(graphs) == 1 and caplog.text.count("the disk is full") == 1


@exhaustive
def test_past_the_limit_on_versions_the_compiled_ones_stay_in_use(caplog):
    fast, plain = pair()
    with torch._dynamo.config.patch(recompile_limit=1):
        assert_same_step(fast, plain)
        assert compiled_calls(lambda: assert_same_step(fast, plain, 1)) == 0
        assert compiled_calls(lambda: assert_same_step(fast, plain, 3)) == 2
    assert caplog.text.count("runs without compiling") == 1 and "recompile_limit, which is 1" in caplog.text


@exhaustive
def test_a_bad_call_raises_as_usual_and_compiling_goes_on(caplog):
    fast, plain = pair()
    with pytest.raises(RuntimeError, match="must match the size"):
        fast(**batch(fast), position_ids=torch.arange(3)[None], attention_mask=torch.ones(4, 7))
    assert compiled_calls(lambda: assert_same_step(fast, plain)) == 2
    assert "speed_up" not in caplog.text


def test_what_stands_in_the_way_is_named(monkeypatch):
    def outcome(model):
        applied, why = only(model, "blocks")["blocks"]
        assert not applied and not any("forward" in vars(block) for block in layers(model))
        return why

    hooked = wrapped("llama", "clm")
    layers(hooked)[1].mlp.register_forward_pre_hook(lambda module, args: None)
    assert "LlamaMLP has a hook" in outcome(hooked)
    assert "no adapted layer" in outcome(wrapped("llama", "clm", attributes={}, coarse_targets=["lm_head"]))
    whole = wrapped("llama", "clm")
    whole.compile(backend="eager")
    assert "torch.compile already" in outcome(whole)
    use_compiler(monkeypatch, "none")
    assert "M2A_BLOCK_COMPILER is none" in outcome(wrapped("llama", "clm"))
    use_compiler(monkeypatch, "inductr")
    with pytest.raises(ValueError, match="is 'inductr'; expected"):
        outcome(wrapped("llama", "clm"))
    if not torch.cuda.is_available():
        from torch._inductor import config

        use_compiler(monkeypatch, "inductor")
        with config.patch({"cpp.cxx": ("no-such-compiler",)}):
            assert "needs a C++ compiler" in outcome(wrapped("llama", "clm"))
        assert compat.has_cpp_compiler()


@exhaustive
@pytest.mark.parametrize(
    ("family", "task", "settings"),
    [
        ("bert", "classification", {"logit_bias": True}),
        ("roberta", "mlm", {"fine_kind": "lora", "fine_rank": 2}),
        ("distilbert", "classification", {"attributes": {}}),
        ("albert", "classification", {"coarse": "kron"}),
        ("gpt2", "clm", {"train_backbone": True}),
        ("llama", "clm", {"fine_targets": "all-linear", "kron_side": 2}),
    ],
)
def test_each_family_compiles_once(monkeypatch, family, task, settings):
    use_compiler(monkeypatch, "m2a_counting_aot")
    fast, plain = pair(family, task, **settings)
    for rows, length in [(4, 4), (3, 9)]:
        assert compiled_calls(functools.partial(assert_same_step, fast, plain, rows, length)) == 2
    assert len(graphs) == 1


@exhaustive
def test_an_encoder_and_a_decoder(monkeypatch):
    def build():
        torch.manual_seed(0)
        sizes = {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 3, "num_heads": 4, "dropout_rate": 0.0}
        config = transformers.T5Config(vocab_size=64, decoder_start_token_id=0, feed_forward_proj="gated-gelu", **sizes)
        settings = m2a.M2AConfig(ATTRIBUTES, rank=2, coarse_targets="all-linear")
        return randomise(m2a.get_m2a_model(transformers.T5ForConditionalGeneration(config), settings)).train()

    fast, plain = build(), build()
    only(fast, "projections", "blocks")
    for rows, length in [(4, 7), (3, 9)]:
        check = functools.partial(assert_same_step, fast, plain, rows, length, labels=tokens(rows, length - 2))
        assert compiled_calls(check) == 6
    assert len(graphs) == 4  # Each stack's first block makes the position bias.


@exhaustive
def test_a_batch_with_no_hidden_id_needs_no_version_of_its_own():
    fast, plain = pair(hide_rate=1e-9)
    optimizers = [m2a.create_optimizer(model, lr=0.01, eps=0.01, weight_decay=0.1) for model in (fast, plain)]
    for ids in (IDS.clamp(min=0), IDS, IDS.clamp(min=0)):
        for model, optimizer in zip((fast, plain), optimizers, strict=True):
            model(**batch(model) | {"attribute_ids": ids}).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert len(graphs) == 1
    assert_same(fast.state_dict(), plain.state_dict())
