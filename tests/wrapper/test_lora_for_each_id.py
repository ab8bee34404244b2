"""`fine_kind="lora"`, against PEFT and against merged weights."""

import json

import peft
import pytest
import torch
import torch.nn.functional as F
from support.tiny_models import tiny_model, tokens
from support.wrapped_models import IDS, LABELS, assert_same, gradients, snapshot, wrapped

import m2a
from m2a_kernels import dispatch, row_adam

USERS = ["ann", "bo", "cy"]
TARGETS = {"llama": ["q_proj", "v_proj"], "gpt2": ["c_attn"]}


def lora(family="bert", task="classification", **settings):
    return wrapped(family, task, **{"fine_kind": "lora", "fine_rank": 3, **settings})


def independent(family="llama", users=USERS, **settings):
    config = m2a.M2AConfig.independent({"user": users}, **{"fine_rank": 3, "fine_scale": 2.0, **settings})
    return m2a.get_m2a_model(tiny_model(family, "clm"), config)


def factors(model, user):
    terms = model._view({"user": [user]}).terms
    return {name: (term.a, term.b) for name, ((term,),) in terms.items()}


def peft_factors(model):
    layers = [(name, each) for name, each in model.get_base_model().named_modules() if hasattr(each, "lora_A")]
    return {name: (each.lora_A.default.weight, each.lora_B.default.weight) for name, each in layers}


def as_peft(family, given, rank=3):
    config = peft.LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules=TARGETS[family], fan_in_fan_out=family == "gpt2"
    )
    model = peft.get_peft_model(tiny_model(family, "clm"), config)
    with torch.no_grad():
        for name, pair in peft_factors(model).items():
            for own, value in zip(pair, given[name], strict=True):
                own.copy_(value)
    return model


def flat(pairs):
    return {f"{name} {index}": pair[index].detach() for name, pair in pairs.items() for index in (0, 1)}


@pytest.mark.parametrize("family", TARGETS)
def test_each_user_gets_the_gradient_and_ends_with_the_adapter_that_peft_gives_it_alone(family):
    model = independent(family).train()
    settings = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-6}
    optimizer = m2a.create_optimizer(model, **settings, table_decay=0.1, second_moment="number")
    alone = {user: as_peft(family, factors(model, user)) for user in USERS}
    optimizers = {
        user: torch.optim.AdamW(own.parameters(), **settings, weight_decay=0.1) for user, own in alone.items()
    }
    before = {user: {key: value.clone() for key, value in flat(factors(model, user)).items()} for user in USERS}

    steps = [["ann", "bo", "ann", "ann"], ["cy", "ann", "stranger"], ["bo", "bo", "cy"], ["cy", "bo", "ann", "cy"]]
    for step, users in enumerate(steps):
        text, ids = tokens(len(users), seed=step), model.encode_ids(user=users)
        with dispatch.record_backends() as ran:
            logits = model(text, attribute_ids=ids).logits
        assert "reference" not in ran
        losses = F.cross_entropy(logits[:, :-1].mT, text[:, 1:], reduction="none").mean(1)
        (losses / (ids == ids.T).sum(1)).sum().backward()
        rows = gradients(model)["tables.fine.0.weight"]
        for user in set(users) & set(USERS):
            own = text[[name == user for name in users]]
            alone[user](input_ids=own, labels=own).loss.backward()
            grads = [factor.grad.flatten() for pair in peft_factors(alone[user]).values() for factor in pair]
            assert_same(rows[USERS.index(user)], torch.cat(grads), 1e-4)
            optimizers[user].step()
            optimizers[user].zero_grad()
        optimizer.step()
        optimizer.zero_grad()

    for user in USERS:
        ends = flat(factors(model, user)), flat(peft_factors(alone[user]))
        assert_same(*({key: end[key] - before[user][key] for key in end} for end in ends), 1e-3)


@pytest.mark.parametrize(("family", "task"), [("bert", "classification"), ("gpt2", "clm")])
def test_merged_weights_give_each_samples_output(family, task):
    model = lora(family, task, logit_bias=task == "classification", dropout=0.5, head_modules=[])
    logits = model(tokens(), attribute_ids=IDS).logits
    for row in range(len(IDS)):
        assert_same(model.merge(IDS[row])(tokens()).logits[row], logits[row], 1e-4)
    assert_same(model.merge()(tokens()).logits, model(tokens()).logits, 1e-4)


def test_every_id_starts_alike_whatever_the_seed_and_whenever_it_is_added(tmp_path):
    torch.manual_seed(1)
    first = independent()
    assert_same(first(tokens(3), attribute_ids={"user": USERS}).logits, tiny_model("llama", "clm")(tokens(3)).logits)
    torch.manual_seed(2)
    independent(users=["cy"]).save_pretrained(tmp_path)
    second = m2a.M2AModel.from_pretrained(tiny_model("llama", "clm"), tmp_path, mmap=True)
    second.add_ids(user=["bo", "ann"])
    assert torch.equal(second.tables.fine[0].weight, first.tables.fine[0].weight)
    starts = list(factors(second, "ann").values())
    for a, b in starts:
        assert 0.9 * 24**-0.5 < a.abs().max() <= 24**-0.5
        assert not b.any()
    assert not torch.equal(starts[0][0], starts[1][0])
    two = lora(fresh=True).tables.fine
    assert not torch.equal(two[0].weight[0], two[1].weight[0])


def test_a_new_id_trains_alone_and_a_removed_one_is_erased(tmp_path):
    model = lora(attributes={"user": USERS}).train()
    model.add_ids(user=["di"])
    model.remove_ids(user=["bo"])
    model.train_only_ids(user=["di"])
    before, optimizer = model.tables.fine[0].weight.clone(), m2a.create_optimizer(model, lr=0.02)
    assert optimizer.param_groups[0]["lr"] == 0.02
    ids = {"user": ["di", "ann", "bo", "di"]}
    for _ in range(2):
        model(tokens(), attribute_ids=ids, labels=LABELS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    after = model.tables.fine[0].weight
    assert torch.equal(after[:3], before[:3])
    assert not after[1].any()
    assert (after[3] != before[3]).all()

    model.eval().save_pretrained(tmp_path)
    loaded = m2a.M2AModel.from_pretrained(tiny_model("bert"), tmp_path, host_tables=True)
    assert torch.equal(loaded(tokens(), attribute_ids=ids).logits, model(tokens(), attribute_ids=ids).logits)


@pytest.mark.parametrize(("shrinkage", "kept"), [(4.0, 0.5), (100.0, 0.0)])
def test_shrinkage_pulls_a_row_towards_its_start(shrinkage, kept):
    model = lora(attributes={"user": 2}).train()
    table = model.tables.fine[0]
    before = table.weight.detach().clone()
    optimizer = m2a.create_optimizer(model, table_lr=0.25, shrinkage=shrinkage, id_counts={"user": [9, 2]})
    (0 * model(tokens(1), attribute_ids=torch.tensor([[1]])).logits.sum()).backward()
    optimizer.step()
    start = lora(attributes={"user": 2}, fresh=True).tables.fine[0].weight[0]
    assert torch.equal(table.weight[0], before[0])
    assert_same(table.weight[1], kept * before[1] + (1 - kept) * start)


@pytest.mark.parametrize(
    "way", ["checkpointed", "reentrant", "packed", pytest.param("compiled", marks=pytest.mark.exhaustive)]
)
def test_other_ways_to_run_give_the_same_gradients(way):
    def run(way):
        model = lora("llama", "clm", fine_targets=["v_proj"], coarse_targets=[]).train()
        optimizer, runner, inputs = m2a.create_optimizer(model), model, {"input_ids": tokens()}
        if way in ("checkpointed", "reentrant"):
            model.gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
        elif way == "packed":
            inputs = {"input_ids": tokens().view(1, -1), "position_ids": torch.arange(7).repeat(4)[None]}
        elif way == "compiled":
            runner = torch.compile(model, fullgraph=True, backend="aot_eager")
        runner(**inputs, attribute_ids=IDS).logits.square().sum().backward()
        return gradients(model), optimizer

    assert_same(run(way)[0], run("plain")[0], 1e-4)


def test_beams_follow_their_prompts_lora():
    model, settings = lora("llama", "clm"), {"max_new_tokens": 3, "min_new_tokens": 3, "num_beams": 2}
    together = model.generate(tokens(2), attribute_ids=IDS[:2], **settings)
    for row in range(2):
        assert torch.equal(together[row], model.merge(IDS[row]).generate(tokens(2)[row, None], **settings)[0])


def test_an_id_can_be_given_a_lora_of_lower_rank():
    model, generator = independent(), torch.Generator().manual_seed(0)
    given = {
        name: (torch.randn(2, a.shape[1], generator=generator), torch.randn(len(b), 2, generator=generator) / 20)
        for name, (a, b) in factors(model, "bo").items()
    }
    model._set_lora("user", "bo", {name: (a, 2 * b) for name, (a, b) in given.items()})
    logits = model(tokens(1), attribute_ids={"user": ["bo"]}).logits
    assert_same(logits, as_peft("llama", given, 2)(input_ids=tokens(1)).logits)

    before, (name, (a, b)) = snapshot(model), next(iter(given.items()))
    for bad, message in [
        ({name: (a.repeat(2, 1), b.repeat(1, 2))}, "at most fine_rank, which is 3"),
        ({name: (a, b[1:])}, "expected"),
        ({name: (a / 0, b)}, "not finite"),
        ({"lm_head": (a, b)}, "lm_head, which is not one of fine_targets"),
    ]:
        with pytest.raises(ValueError, match=message):
            model._set_lora("user", "bo", bad)
    assert_same(snapshot(model), before, 0)


@pytest.mark.parametrize("setting", [{"storage": "projected"}, {"unknown": "mean"}, {"multi_valued": ["user"]}])
def test_what_mixes_rows_is_refused(setting):
    with pytest.raises(ValueError, match=f"cannot be combined with {next(iter(setting))}"):
        m2a.M2AConfig({"user": 2}, fine_kind="lora", **setting)


def test_presets_and_later_settings():
    assert m2a.M2AConfig.recommended({"user": 2}, fine_kind="lora").storage == "table"
    with pytest.raises(ValueError, match="expected one, as ids that share a sample"):
        m2a.M2AConfig.independent({"user": 2, "item": 2})
    config = m2a.M2AConfig.independent({"user": 2})
    model = m2a.get_m2a_model(tiny_model("bert"), config)
    assert [name for name, p in model.named_parameters() if p.requires_grad and p.numel()] == ["tables.fine.0.weight"]
    with pytest.raises(ValueError, match="cannot be combined with unknown"):
        model.unknown = "mean"
    with pytest.raises(ValueError, match="second_moment is 'element'"):
        m2a.create_optimizer(model, second_moment="element")


def test_rows_of_the_same_width_but_another_layout_are_refused(tmp_path):
    independent(fine_targets=["k_proj"]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="fine_targets is"):
        independent(fine_targets=["v_proj"]).load_weights(tmp_path)
    with pytest.raises(ValueError, match="fine_kind is not this model's"):
        independent(fine_kind="kron").load_weights(tmp_path)
    path = tmp_path / "m2a_config.json"
    saved = json.loads(path.read_text())
    path.write_text(json.dumps(saved | {"config": saved["config"] | {"fine_rank": 10**12}}))
    with pytest.raises(ValueError, match="rows are not that wide"):
        m2a.M2AModel.from_pretrained(tiny_model("llama", "clm"), tmp_path, mmap=True)


def test_a_second_moment_for_each_number_skips_the_kernel_and_resumes_only_as_itself(monkeypatch):
    monkeypatch.setattr(row_adam.cuda, "takes_rows", lambda state: pytest.fail("the kernel was considered"))
    model = independent().train()
    optimizer = m2a.create_optimizer(model, second_moment="number")
    model(tokens(1), attribute_ids={"user": ["bo"]}, labels=tokens(1)).loss.backward()
    optimizer.step()
    other = m2a.create_optimizer(model)
    other.load_state_dict(optimizer.state_dict())
    with pytest.raises(RuntimeError, match="second_moment"):
        other.step()
