import pytest
import torch
import torch.nn.functional as F
from support.tiny_models import DECODERS, FAMILIES, tiny_model, tokens
from support.tiny_runs import tiny_tokenizer
from support.wrapped_models import IDS, assert_same, gradients, wrapped

from m2a.training import M2ARecipe
from m2a.training.lm_head import LMHead
from m2a.training.objective import IGNORE, Objective, mask_tokens, task_of

LABELS = torch.tensor([0, IGNORE, 1, 2])
MASK = torch.arange(12) < torch.tensor([[12], [9], [5], [12]])
VIEWS = (IDS, torch.full_like(IDS, -1))


def make(model, family="bert", head=None, **recipe):
    return Objective(M2ARecipe(**recipe), task_of(model.backbone), model.config, tiny_tokenizer(family), head, True)


def make_batch(**more):
    return {"input_ids": tokens(4, 12) * MASK, "attention_mask": MASK.long(), "attribute_ids": IDS, **more}


def assert_same_loss(model, objective, batch, expected, **options):
    expected.backward()
    wanted = gradients(model)
    model.zero_grad()
    actual = objective.loss(model, batch, objective.count(batch), **options)
    actual.backward()
    assert_same(actual, expected)
    assert_same(gradients(model), wanted, 1e-4)


@pytest.mark.parametrize(("family", "heat", "detach"), [("bert", 1.0, True), ("gpt2", 4.0, False)])
def test_the_joint_loss_is_the_papers_formula_in_one_forward_pass(family, heat, detach):
    model = wrapped(family).train()
    head = LMHead(tiny_model(family, "clm" if family in DECODERS else "mlm").requires_grad_(False))
    weights = {"lm_weight": 0.5, "general_weight": 0.3, "kl_weight": 2.0}
    objective = make(model, family, head, temperature=heat, detach_personal=detach, **weights)
    torch.manual_seed(0)
    batch = objective.prepare(make_batch(labels=LABELS))
    losses, distributions = [], []
    for ids in VIEWS:
        output = model(batch["input_ids"], MASK, attribute_ids=ids, output_hidden_states=True)
        everywhere = head(output.hidden_states[-1].flatten(0, 1))
        lm = F.cross_entropy(everywhere, batch["targets"].flatten())
        losses.append(F.cross_entropy(output.logits, LABELS) + 0.5 * lm)
        distributions.append((output.logits[LABELS >= 0] / heat).softmax(-1))
    p, q = distributions
    p = p.detach() if detach else p
    expected = losses[0] + 0.3 * losses[1] + 2.0 * heat**2 * (p * (p / q).log()).sum(-1).mean()
    rows = []
    model.register_forward_pre_hook(lambda _, args, kwargs: rows.append(len(kwargs["input_ids"])), with_kwargs=True)
    assert_same_loss(model, objective, batch, expected)
    assert rows == [8]


def test_regression_uses_squared_distance_and_separation_only_the_general_loss():
    model, labels = wrapped(task="regression").train(), torch.tensor([0.5, torch.nan, -1.0, 2.0])
    objective = make(model, general_weight=0.5, kl_weight=2.0)
    batch, known = objective.prepare(make_batch(labels=labels)), ~labels.isnan()
    for separation in (False, True):
        model.zero_grad()
        personal, general = (model(batch["input_ids"], MASK, attribute_ids=ids).logits[known, 0] for ids in VIEWS)
        own = [F.mse_loss(view, labels[known]) for view in (personal, general)]
        expected = (own[1] if separation else own[0] + 0.5 * own[1]) + 2 * F.mse_loss(general, personal.detach())
        assert_same_loss(model, objective, batch, expected, separation=separation)


@pytest.mark.parametrize("family", FAMILIES)
def test_language_modelling_equals_the_backbones_loss_with_logits_only_where_predicted(family):
    model = wrapped(family, "clm" if family in DECODERS else "mlm").train()
    objective = make(model, family, LMHead(model.backbone), kl_weight=1.0)
    torch.manual_seed(0)
    batch = objective.prepare(make_batch())
    labels = batch["input_ids"].masked_fill(~MASK, IGNORE) if family in DECODERS else batch["targets"]
    expected = model(batch["input_ids"], MASK, attribute_ids=IDS, labels=labels).loss
    made = []
    model.get_output_embeddings().register_forward_hook(lambda *call: made.append(call[-1].shape[:-1].numel()))
    assert_same_loss(model, objective, batch, expected)
    assert made == [(batch["targets"] != IGNORE).sum()]


def test_the_token_kl_term_can_be_switched_on():
    model = wrapped("gpt2", "clm").train()
    objective = make(model, "gpt2", LMHead(model.backbone), token_kl_weight=2.0)
    batch = objective.prepare(make_batch())
    p, q = (model(batch["input_ids"], MASK, attribute_ids=i).logits[:, :-1][MASK[:, 1:]].softmax(-1) for i in VIEWS)
    own = F.nll_loss(p.log(), batch["input_ids"][:, 1:][MASK[:, 1:]])
    assert_same_loss(model, objective, batch, own + 2 * (p.detach() * (p.detach() / q).log()).sum(-1).mean())


@pytest.mark.parametrize(
    ("recipe", "masked", "predicted"),
    [
        ({"lm_weight": 0.5}, [0, 1, 2, 3], True),
        ({"lm_weight": 0.5, "lm_rows": "labelled"}, [0, 2, 3], True),
        ({"lm_weight": 0.5, "lm_rows": "unlabelled"}, [1], True),
        ({}, [0, 1, 2, 3], False),
    ],
)
def test_which_rows_are_masked(recipe, masked, predicted):
    torch.manual_seed(0)
    objective = make(wrapped(), head=torch.nn.Identity(), mask_rate=0.9, **recipe)
    batch = objective.prepare(make_batch(labels=LABELS))
    assert (batch["input_ids"] != make_batch()["input_ids"]).any(1).nonzero().flatten().tolist() == masked
    assert ("targets" in batch) == predicted


def test_masking_takes_its_share_and_leaves_special_tokens():
    torch.manual_seed(0)
    tokenizer, original = tiny_tokenizer(), tokens(200, 200)
    corrupted, targets = mask_tokens(original, torch.ones_like(original).bool(), 0.15, tokenizer)
    ordinary, chosen = original > 4, targets != IGNORE
    assert not chosen[~ordinary].any()
    assert chosen[ordinary].float().mean() == pytest.approx(0.15, abs=0.01)
    assert (corrupted[chosen] == tokenizer.mask_token_id).float().mean() == pytest.approx(0.8, abs=0.02)
    assert (corrupted == original)[chosen].float().mean() == pytest.approx(0.1, abs=0.02)
    assert torch.equal(torch.where(chosen, targets, corrupted), original)


@pytest.mark.parametrize("bad", [{"lm_rows": "some"}, {"kl_weight": -1}, {"hide_rate": 1.0}, {"temperature": 0}])
def test_a_bad_recipe_names_the_setting(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        M2ARecipe(**bad)
