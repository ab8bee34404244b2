"""`logit_factors`: the dot products of a sample's ids, added to a classifier's logits."""

import itertools

import peft
import pytest
import torch
import torch.nn.functional as F
from support.merged_models import assert_each_gets_its_own
from support.tiny_models import tiny_model, tokens
from support.wrapped_models import ATTRIBUTES, IDS, LABELS, assert_same, gradients, wrapped

import m2a

FACTORS = {"logit_bias": True, "logit_factors": 4}


@pytest.mark.parametrize("by_row", [False, True])
def test_every_pair_of_known_ids_adds_its_dot_product_for_each_class(by_row):
    attributes, ids = ATTRIBUTES | {"shop": 2}, torch.cat([IDS, torch.tensor([[1], [0], [-1], [-1]])], 1)
    model = wrapped(attributes=attributes, **FACTORS).train()
    tables = [table.weight.detach().double().requires_grad_() for table in model.tables.bias]
    with torch.no_grad():
        expected = model.backbone.classifier(model(tokens(), attribute_ids=ids, skip_head=True).pooler_output).double()
    for sample, label in itertools.product(range(4), range(3)):
        rows = [table[id_] for table, id_ in zip(tables, ids[sample], strict=True) if id_ >= 0]
        own = [row[3 + 4 * label : 7 + 4 * label] for row in rows]
        expected[sample, label] += sum(row[label] for row in rows)
        expected[sample, label] += (sum(own).square().sum() - sum(each.square().sum() for each in own)) / 2
    F.cross_entropy(expected, LABELS).backward()

    _optimizer = m2a.create_optimizer(model) if by_row else None
    output = model(tokens(), attribute_ids=ids, labels=LABELS)
    output.loss.backward()
    assert_same(output.logits, expected)
    for index, table in enumerate(tables):
        assert_same(gradients(model)[f"tables.bias.{index}.weight"], table.grad)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_they_are_merged_saved_and_exported(task, tmp_path):
    model = wrapped(task=task, **FACTORS)
    logits = assert_each_gets_its_own(model, input_ids=tokens())
    model.save_pretrained(tmp_path / "saved")
    loaded = m2a.M2AModel.from_pretrained(tiny_model("bert", task), tmp_path / "saved")
    assert torch.equal(loaded(tokens(), attribute_ids=IDS).logits, logits)
    model.export_peft(tmp_path / "one", IDS[0])
    exported = peft.PeftModel.from_pretrained(tiny_model("bert", task), tmp_path / "one")
    assert_same(exported(tokens()).logits[0], logits[0])


def test_a_list_of_ids_gives_the_mean_of_their_terms():
    attributes = {"genre": ["war", "noir"], "user": ["ann"]}
    model = wrapped(attributes=attributes, multi_valued=["genre"], fine_targets=[], **FACTORS)
    ids = {"genre": [["war"], ["noir"], ["war", "noir"]], "user": ["ann"] * 3}
    war, noir, both = model(tokens(1).expand(3, -1), attribute_ids=ids).logits
    assert_same(both, (war + noir) / 2)


def test_ids_start_apart_but_alike_in_every_process_and_added_ones_at_zero(capsys):
    found = []
    for seed in (0, 1):
        torch.manual_seed(seed)
        model = m2a.get_m2a_model(tiny_model("bert"), m2a.M2AConfig({"user": ["a", "b"], "item": ["x"]}, **FACTORS))
        model.add_ids(user=["c", "d"], item=["y"])
        found.append(torch.cat([table.weight.detach() for table in model.tables.bias]))
    assert torch.equal(*found) and not found[0][:, :3].any()
    assert torch.linalg.matrix_rank(found[0][[0, 1, 4]]) == 3 and not found[0][[2, 3, 5]].any()
    model.print_trainable_parameters()
    assert f"for each id: {sum(table.weight.shape[1] for table in model.tables.of('user'))}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"logit_bias": False}, "needs logit_bias"),
        ({"attributes": {"user": 3}}, "at least two attributes"),
        ({"without_attributes": ["item"]}, "at least two attributes"),
        ({"logit_factors": -1}, "logit_factors is -1"),
        ({"logit_factors": 0.0}, "logit_factors is 0.0"),
        ({"logit_factors": 2.5}, "logit_factors is 2.5"),
    ],
)
def test_what_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        m2a.M2AConfig(**{"attributes": ATTRIBUTES} | FACTORS | settings)
