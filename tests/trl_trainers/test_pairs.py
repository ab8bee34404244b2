"""Both answers of a pair get its ids, and DPO's reference is the model as it stood at the start."""

import copy
import math

import datasets
import pytest
import torch
import torch.nn.functional as F
import transformers
import trl
from support import trl_runs
from support.packed_calls import spied
from support.tiny_models import randomise, tiny_model
from support.trl_runs import CHOSEN, EOS, NAMES, PROMPTS, REJECTED, STEPS, ids, losses, named, pairs, tokenizer
from support.wrapped_models import assert_same, snapshot

import m2a

LN2 = pytest.approx(math.log(2), abs=1e-5)
SAVING = {"save_strategy": "steps", "save_steps": 1, "max_steps": 3}


def dpo(model, folder, reference=None, *, data=None, kind=None, **settings):
    return (kind or m2a.trl.DPOTrainer)(
        model,
        reference,
        trl.DPOConfig(folder, **STEPS | settings),
        train_dataset=data or pairs(),
        eval_dataset=pairs(),
        processing_class=tokenizer(),
    )


def reward(model, folder, **settings):
    arguments = trl.RewardConfig(folder, **STEPS | settings)
    return m2a.trl.RewardTrainer(model, arguments, train_dataset=pairs(), processing_class=tokenizer())


def margins(score):
    """`score` takes a pair's number and a whole text."""
    return torch.stack(
        [score(i, [*PROMPTS[i], *CHOSEN[i], EOS]) - score(i, [*PROMPTS[i], *REJECTED[i], EOS]) for i in range(6)]
    )


def dpo_loss(model, reference):
    def of(each):
        return margins(lambda i, text: trl_runs.log_probs(each, text, ids(i))[len(PROMPTS[i]) - 1 :].sum())

    return -F.logsigmoid(0.1 * (of(model) - of(reference).detach())).mean()


def reward_loss(model):
    return -F.logsigmoid(margins(lambda i, text: model(torch.tensor([text]), attribute_ids=ids(i)).logits)).mean()


@pytest.mark.parametrize(("precompute", "fast"), [(False, False), (False, True), (True, False), (True, True)])
def test_dpo_equals_a_loop_over_single_answers(precompute, fast, tmp_path):
    def make(model):
        assert not fast or m2a.speed_up(model)["packing"].applied
        calls.reset_mock()
        return dpo(model, tmp_path, precompute_ref_log_probs=precompute)

    model, start = named(), named()
    with spied() as calls:
        trainer = trl_runs.assert_trains_like_a_loop(model, make, lambda model: dpo_loss(model, start))
    assert calls.called == fast and losses(trainer)[0] == LN2
    expected = pytest.approx(dpo_loss(model.eval(), start).item(), rel=1e-4)
    assert trainer.evaluate()["eval_loss"] == expected and trainer.evaluate(pairs())["eval_loss"] == expected
    assert trainer.ref_model.lm_head.weight is model.lm_head.weight


@pytest.mark.parametrize(("family", "fast"), [("llama", False), ("llama", True), ("bert", True)])
def test_a_reward_model_equals_a_loop_over_single_answers(family, fast, tmp_path):
    def make(model):
        assert not fast or m2a.speed_up(model)["packing"].applied
        calls.reset_mock()
        return reward(model, tmp_path)

    model = named(family, "regression", head_modules=["score" if family == "llama" else "bert.pooler"])
    with spied() as calls:
        trainer = trl_runs.assert_trains_like_a_loop(model, make, reward_loss)
    assert calls.called == fast
    trainer.save_model(tmp_path / "final")
    loaded = m2a.M2AModel.from_pretrained(tiny_model(family, "regression"), tmp_path / "final")
    assert trainer.evaluate(pairs())["eval_loss"] == pytest.approx(reward_loss(loaded).item(), rel=1e-4)


def served(model):
    """Return a list that gets the ids with which the first attribute's table is read in training."""
    seen = []
    model.tables.fine[0].register_forward_pre_hook(lambda table, args: seen.append(args[0]) if table.training else None)
    return seen


def assert_hidden_in_pairs(seen):
    chosen, rejected = torch.stack(seen).chunk(2, 1)
    assert torch.equal(chosen, rejected) and 1 / 6 < (chosen < 0).float().mean() < 1


@pytest.mark.parametrize("precompute", [False, True])
def test_nothing_random_parts_the_model_from_its_reference(precompute, tmp_path):
    model = named(hide_rate=0.5, dropout=0.3, unknown="random", multi_valued=["item"] * precompute)
    trainer = dpo(model, tmp_path, precompute_ref_log_probs=precompute, learning_rate=0.0, max_steps=3)
    seen = served(model)
    trainer.train()
    assert losses(trainer) == [LN2] * 3 and trainer.evaluate()["eval_loss"] == LN2
    assert_hidden_in_pairs(seen)
    assert model.unknown == "random"


def test_a_reward_model_hides_an_id_from_both_answers_or_neither(tmp_path):
    model = named("llama", "regression", hide_rate=0.5)
    seen = served(model)
    reward(model, tmp_path).train()
    assert_hidden_in_pairs(seen)


@pytest.mark.parametrize(
    ("given", "settings"),
    [
        ("start", {"precompute_ref_log_probs": True}),
        ("checkpoint", {"precompute_ref_log_probs": True}),
        ("checkpoint", {}),
        ("reordered", {}),
        ("start", {"sync_ref_model": True, "ref_model_sync_steps": 1}),
    ],
)
def test_a_resumed_run_has_the_reference_of_the_first(given, settings, tmp_path):
    model, checkpoint = named(hide_rate=0.3), tmp_path / "checkpoint-1"
    first = dpo(model, tmp_path, **SAVING, **settings)
    first.train()
    resumed = named(hide_rate=0.3, attributes=NAMES | {"user": NAMES["user"][:: -1 if given == "reordered" else 1]})
    if given == "checkpoint":
        resumed.load_weights(checkpoint)
    second = dpo(resumed, tmp_path, **SAVING, **settings)
    second.train(str(checkpoint))
    assert losses(second) == pytest.approx(losses(first), rel=1e-4) and losses(first)[1] != LN2
    assert second.evaluate()["eval_loss"] == pytest.approx(first.evaluate()["eval_loss"], rel=1e-4)
    assert second.precompute_ref_logps == (given == "start" and first.precompute_ref_logps)


def test_syncing_moves_the_reference_and_leaves_the_backbone(tmp_path):
    model, start = named(), snapshot(named())
    trainer = dpo(model, tmp_path, sync_ref_model=True, ref_model_sync_steps=2, ref_model_mixup_alpha=0.25)
    trainer.train()
    moved = {name: 0.75 * start[name] + 0.25 * tensor for name, tensor in snapshot(model).items()}
    assert_same(snapshot(trainer.ref_model), moved, 1e-6)
    assert torch.equal(model.lm_head.weight, named().lm_head.weight)


def test_the_best_checkpoint_comes_back_beside_the_same_reference(tmp_path):
    best = {"eval_strategy": "steps", "load_best_model_at_end": True, "greater_is_better": True}
    trainer = dpo(named(), tmp_path, save_total_limit=1, **SAVING, **best)
    trainer.train()
    seen = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    assert trainer.evaluate()["eval_loss"] == seen[0] > seen[-1]


def test_a_given_reference_is_used_and_must_be_given_again(tmp_path):
    model, reference = named(), randomise(named(), seed=1)
    expected = dpo_loss(model, reference).item()
    trainer = dpo(model, tmp_path, reference.train(), **SAVING)
    trainer.train()
    assert losses(trainer)[0] == pytest.approx(expected, rel=1e-4)
    with pytest.raises(ValueError, match="holds no reference"):
        dpo(named(), tmp_path).train(str(tmp_path / "checkpoint-1"))
    with pytest.raises(ValueError, match="number, name or order"):
        dpo(named(), tmp_path, named(attributes=NAMES | {"item": ["z", "y", "x"]}))


@pytest.mark.parametrize("change", ["backbone", "names"])
def test_cached_log_probabilities_do_not_serve_another_model(change, tmp_path):
    pairs().save_to_disk(tmp_path / "data")
    other = named(attributes=NAMES | {"item": ["z", "y", "x"]} if change == "names" else NAMES)
    other.lm_head.weight.mul_(2 if change == "backbone" else 1)
    for model in (named(), other):
        trainer = dpo(model, tmp_path, data=datasets.load_from_disk(tmp_path / "data"), precompute_ref_log_probs=True)
        trainer.train()
        assert losses(trainer)[0] == LN2


@pytest.mark.parametrize("bits", [None, 4, 8])
def test_dpo_follows_sft_on_one_model_under_autocast(bits, tmp_path):
    backbone = tiny_model("llama", "clm", hidden_size=64, intermediate_size=128, num_hidden_layers=1)
    if bits:
        backbone.save_pretrained(tmp_path / "base")
        quantisation = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
        backbone = type(backbone).from_pretrained(tmp_path / "base", quantization_config=quantisation, device_map="cpu")
    torch.manual_seed(0)
    model = randomise(m2a.get_m2a_model(backbone, m2a.M2AConfig(NAMES, rank=2)))
    arguments, data = trl.SFTConfig(tmp_path, **STEPS | {"bf16": True}), pairs().rename_column("chosen", "completion")
    m2a.trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer()).train()
    before = snapshot(model)
    trainer = dpo(model, tmp_path, bf16=True, **SAVING)
    assert_same(snapshot(model), before, 0)
    trainer.train()
    assert losses(trainer)[0] == LN2 and losses(trainer)[-1] < 0.69
    assert_same(snapshot(trainer.ref_model), before, 0)
    assert {tensor.dtype for tensor in snapshot(model).values()} == {torch.float32}
    text = torch.tensor([CHOSEN[0]])
    assert not torch.equal(*(each.eval()(text, attribute_ids=ids(0)).logits for each in (model, trainer.ref_model)))


@pytest.mark.parametrize("settings", [{}, {"attributes": {}}, {"fine_kind": "lora", "coarse_targets": []}])
def test_trls_own_trainer_takes_the_bare_backbone_only_while_the_model_equals_it(settings, tmp_path):
    model = named(fresh=True, **settings)
    tiny_model("llama", "clm").save_pretrained(tmp_path / "base")
    model.config.name_or_path = str(tmp_path / "base")
    trained = randomise(copy.deepcopy(model))
    assert not isinstance(dpo(model, tmp_path, kind=trl.DPOTrainer).ref_model, m2a.M2AModel)
    with pytest.raises(ValueError, match=r"bare backbone.*m2a\.trl\.DPOTrainer"):
        dpo(trained, tmp_path, kind=trl.DPOTrainer)
    assert isinstance(dpo(trained, tmp_path, copy.deepcopy(trained), kind=trl.DPOTrainer).ref_model, m2a.M2AModel)


def test_trls_kto_trainer_is_stopped_too(tmp_path):
    arguments = trl.KTOConfig(tmp_path, use_cpu=True, bf16=False, report_to=[])
    with pytest.raises(ValueError, match="bare backbone"):
        trl.KTOTrainer(named(), args=arguments, train_dataset=pairs(), processing_class=tokenizer())
