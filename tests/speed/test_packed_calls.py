"""After speed_up a call runs on its real tokens, and gives the same."""

import copy
import functools
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from support.packed_calls import (
    LENGTHS,
    ORDINARY,
    POSITIONS,
    assert_agree,
    models,
    pack,
    padded,
    pair,
    plain_lora,
    results,
    segments_seen,
    spied,
    with_labels,
)
from support.tiny_models import FAMILIES, tiny_model, tokens, wrap
from support.wrapped_models import IDS, LABELS, assert_same, gradients, wrapped
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from m2a.wrapper.compat import plain_name

BOUNDS = torch.tensor([0, *LENGTHS]).cumsum(0).int()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_classifier_agrees(family):
    assert_agree(*models(family, "classification"), padded() | {"labels": LABELS}, LENGTHS)


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize(("family", "task"), [("llama", "clm"), ("gpt2", "clm"), ("bert", "mlm"), ("roberta", "mlm")])
def test_a_padded_language_model_agrees(family, task, left):
    assert_agree(*models(family, task), with_labels(padded(left=left)) | {"output_hidden_states": True}, LENGTHS)


@pytest.mark.parametrize(
    "keywords", [{}, {"attention_mask": torch.ones(4, 7)}, {"position_ids": torch.arange(2, 9)[None]}]
)
def test_rows_without_padding_are_segments(keywords):
    assert_agree(*models(), {"input_ids": tokens(), "attribute_ids": IDS} | keywords, (7,) * 4)


def test_token_types_embeddings_and_positions_follow_their_tokens():
    fast, plain = models("bert", "mlm")
    batch = padded() | {"token_type_ids": tokens() % 2, "position_ids": torch.arange(7) + torch.arange(4)[:, None]}
    batch["inputs_embeds"] = plain.get_input_embeddings()(batch.pop("input_ids"))
    assert_agree(fast, plain, batch, LENGTHS)


@pytest.mark.parametrize(
    "settings",
    [
        {"fine_kind": "lora", "fine_rank": 2},
        {"storage": "projected", "coarse": "kron"},
        {"fine_targets": ["q_proj", "down_proj", "lm_head"]},
    ],
)
def test_each_kind_of_term_follows_its_sample(settings):
    assert_agree(*pair(wrapped("llama", "clm", **settings)), with_labels(padded()), LENGTHS)


def test_a_pooler_with_terms_for_each_id_gets_the_rows_of_the_batch():
    model = wrapped(fine_targets=["query", "pooler.dense"], head_modules=["classifier"])
    assert_agree(*pair(model), padded(), LENGTHS)


def test_the_base_model_and_tuples_and_disabled_adapters():
    fast, plain = models()
    real = padded()["attention_mask"].bool()
    with spied() as attend, fast.disable_adapter(), plain.disable_adapter():
        actual, expected = (model.base_model(**padded(), return_dict=False) for model in (fast, plain))
    assert segments_seen(attend) == LENGTHS and type(actual) is tuple
    assert_same(actual[0][real], expected[0][real])


@pytest.mark.parametrize("marks", [{"position_ids": POSITIONS}, {"cu_seq_lens_q": BOUNDS, "max_length_q": 7}])
@pytest.mark.parametrize(("family", "task"), [("llama", "clm"), ("gpt2", "clm"), ("bert", "mlm")])
def test_samples_that_the_user_packed_equal_the_padded_ones(family, task, marks):
    (fast, plain), batch = models(family, task), padded()
    with spied() as attend:
        row = batch["input_ids"][batch["attention_mask"].bool()][None]
        actual, ours = results(fast, {"input_ids": row, "attribute_ids": IDS, **marks})
    expected, theirs = results(plain, batch)
    assert segments_seen(attend) == LENGTHS
    assert_same(actual["logits"][0], expected["logits"])
    assert_same(ours, theirs, 1e-4)


def test_a_row_with_one_id_may_hold_several_segments():
    positions = torch.tensor([[0, 1, 2, 0, 1], [0, 0, 1, 2, 3]])
    batch = {"input_ids": tokens(2, 5), "position_ids": positions}
    assert_agree(*models(), batch | {"attribute_ids": IDS[:2]}, (3, 2, 1, 4))
    fast, plain = pair(plain_lora())
    assert_agree(fast, plain, batch, (3, 2, 1, 4))
    assert_agree(fast, plain, batch | {"attention_mask": torch.ones(2, 5)}, None)


def test_an_empty_segment_keeps_its_row_of_ids():
    batch = {"input_ids": tokens(1, 9), "attribute_ids": IDS, "cu_seq_lens_q": torch.tensor([0, 3, 3, 7, 9])}
    assert_agree(*models(), batch, (3, 4, 2))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"cu_seq_lens_q": torch.tensor([0, 2, 7, 12, 15])}, "do not start again"),
        ({"use_cache": True}, "whenever it has a cache"),
        ({"attention_mask": torch.ones(1, 15)}, "leave attention_mask out"),
    ],
)
def test_what_would_join_users_is_still_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        models()[0](tokens(1, 15), attribute_ids=IDS, position_ids=POSITIONS, **keywords)


def test_a_loss_from_outside_that_reads_padding_raises():
    logits = models()[0](**padded()).logits
    with pytest.raises(ValueError, match="depends on outputs at padded places"):
        F.cross_entropy(logits.flatten(0, 1), tokens().flatten()).backward()


def test_a_loss_from_outside_may_normalise_states_before_it_masks_them():
    losses, mask = [], padded()["attention_mask"][..., None]
    with spied() as attend:
        for model in models("bert", "mlm"):
            states = model.base_model(**padded()).last_hidden_state
            losses.append((states / states.std(-1, keepdim=True) * mask).sum(1).sin().sum())
    assert segments_seen(attend) == LENGTHS
    assert_same(*losses, 1e-4)


@pytest.mark.parametrize(("labelled", "training"), [(False, False), (True, False), (False, True)])
def test_inference_alone_computes_padded_places(labelled, training):
    fast, plain = (model.train(training) for model in copy.deepcopy(models("bert", "mlm")))
    with spied() as attend, torch.no_grad():
        actual, expected = (model(**with_labels(padded()) if labelled else padded()).logits for model in (fast, plain))
    assert segments_seen(attend) == (LENGTHS if labelled or training else None)
    assert torch.equal(actual, expected) != attend.called


def test_an_overflow_is_not_taken_for_reading_padding():
    (fast, _), batch = models(), padded()
    fast.zero_grad()
    ((fast(**batch).logits * batch["attention_mask"][..., None]).sum() * torch.inf).backward()
    assert not all(each.isfinite().all() for each in gradients(fast).values())


@pytest.mark.parametrize("family", ["llama", "roberta"])
def test_a_padding_token_in_a_text_is_no_padding(family):
    batch = padded()
    batch["input_ids"][0, 2] = batch["input_ids"][2, 4] = 0
    assert_agree(*models(family, "classification"), batch, LENGTHS)


def test_a_classifier_may_get_its_padding_token_later():
    fast, plain = pair(wrap(tiny_model("llama", pad_token_id=None)))
    assert fast.config.pad_token_id is None
    fast.config.pad_token_id = plain.config.pad_token_id = 0
    assert_agree(fast, plain, padded(), LENGTHS)


def test_the_experts_auxiliary_loss_agrees():
    backbone = tiny_model("mixtral", "clm", num_key_value_heads=2, num_local_experts=4, router_aux_loss_coef=1.0)
    both, real = pair(wrap(backbone)), padded()["attention_mask"].flatten().bool()
    assert_agree(*both, with_labels(padded()) | {"output_router_logits": True}, LENGTHS)
    outputs = (model.base_model(**padded(), output_router_logits=True, return_dict=False) for model in both)
    assert_same(*(output[-1][1][real] for output in outputs))


def test_a_sliding_window_agrees():
    backbone = tiny_model("mistral", "clm", num_key_value_heads=2, sliding_window=3)
    assert_agree(*pair(wrap(backbone)), with_labels(padded(left=True)), LENGTHS)


def _checkpoint(model, kind):
    if kind == "wrapper":
        layers = model.model.layers if hasattr(model, "model") else model.bert.encoder.layer
        layers[0], layers[1] = map(checkpoint_wrapper, layers)
    else:
        model.gradient_checkpointing_enable({"use_reentrant": kind == "reentrant"})


@pytest.mark.parametrize("kind", ["reentrant", "not reentrant", "wrapper"])
@pytest.mark.parametrize(("family", "task"), [("llama", "clm"), ("bert", "mlm")])
def test_two_checkpointed_passes_before_one_backward(family, task, kind):
    fast, plain = copy.deepcopy(models(family, task))
    _checkpoint(fast, kind)
    batches = [padded(), padded([2, 6, 3, 4], seed=1) | {"attribute_ids": IDS.flip(0)}]
    with spied() as attend:
        for model in (fast, plain):
            model.zero_grad()
            sum(model(**with_labels(batch)).loss for batch in batches).backward()
    assert attend.call_count == 8
    assert_same({plain_name(name): each for name, each in gradients(fast).items()}, gradients(plain), 1e-4)


def test_a_recomputation_that_has_lost_its_frame_raises():
    fast, _ = pair(plain_lora())
    block = fast.model.layers[1]
    inner = block.forward
    block.forward = lambda x, **kwargs: checkpoint(functools.partial(inner, **kwargs), x, use_reentrant=True)
    batch = with_labels(padded())
    loss = fast(batch["input_ids"], batch["attention_mask"], labels=batch["labels"]).loss
    with pytest.raises(RuntimeError, match="size"):
        loss.backward()


def test_attention_dropout_is_applied_in_training_and_replayed():
    fast, _ = pair(wrap(tiny_model("bert", attention_probs_dropout_prob=0.5)))
    recomputed = copy.deepcopy(fast)
    _checkpoint(recomputed, "not reentrant")
    with spied() as attend:
        actual, expected = (seeded_results(model) for model in (recomputed, fast))
        assert {call.kwargs["dropout"] for call in attend.call_args_list} == {0.5}
        assert not torch.allclose(fast.eval()(**padded()).logits, expected[0]["logits"], atol=1e-2)
    assert_same(actual[1], expected[1])


def seeded_results(model):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return results(model, padded())


def test_autocast_agrees():
    with torch.autocast("cpu", torch.bfloat16), spied() as attend:
        actual, expected = (model(**with_labels(padded())).loss for model in models())
    assert segments_seen(attend) == LENGTHS
    assert_same(actual, expected, 1e-2)


def test_another_thread_is_not_packed_with_this_ones_call():
    (fast, plain), seen = copy.deepcopy(models()), []

    def interrupt(x):
        del mlp.forward
        thread = threading.Thread(target=lambda: seen.append(fast(**ORDINARY["a hole"]).logits))
        thread.start(), thread.join()
        return mlp(x)

    mlp = fast.model.layers[0].mlp
    mlp.forward = interrupt
    assert_agree(fast, plain, padded(), LENGTHS)
    assert torch.equal(seen[0], plain(**ORDINARY["a hole"]).logits)


def test_a_call_that_fails_leaves_nothing_behind():
    with pytest.raises(IndexError):
        models()[0](**padded() | {"input_ids": tokens() + 1000})
    assert_agree(*models(), ORDINARY["a hole"], None)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_packs_and_follows_its_own_config(clone):
    fast, plain = pair(wrapped("llama", "clm"))
    other = clone(fast)
    other.set_attn_implementation("eager")
    assert other.model.layers[0].self_attn.config._attn_implementation == "eager"
    assert fast.model.layers[0].self_attn.config._attn_implementation == "sdpa"
    assert other(**padded(), output_attentions=True).attentions[0].shape == (4, 4, 7, 7)
    assert_agree(other, plain, padded(), LENGTHS)


def test_speeding_up_leaves_no_trace_in_the_config_the_modes_or_the_random_numbers():
    model = wrap(tiny_model("bert", attention_probs_dropout_prob=0.1)).train()
    model.bert.embeddings.eval()

    def state():
        modes = [module.training for module in model.modules()]
        return copy.deepcopy(vars(model.config)), modes, torch.get_rng_state().tolist()

    before = state()
    assert pack(model).applied and state() == before


def test_a_merged_model_has_nothing_of_it():
    merged = pair(wrapped())[0].merge(IDS[0])
    assert b"m2a.speed" not in pickle.dumps(merged)
    assert merged.bert.encoder.layer[0].attention.self.config is merged.config


class _Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.reads, self.shapes = 0, set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.reads += function.__name__.partition(".")[0] in ("_local_scalar_dense", "nonzero", "is_nonzero", "equal")
        self.shapes.add(tuple(getattr(result, "shape", ())))
        return result


@pytest.mark.parametrize("marks", ["attention_mask", "position_ids", None])
def test_a_call_reads_the_device_once_at_most_and_makes_no_square_mask(marks, monkeypatch):
    fast, _ = pair(plain_lora())
    given = {"attention_mask": padded([11, 2, 5, 1])["attention_mask"], "position_ids": torch.arange(11)[None] % 4}
    lists, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda self: lists.append(self) or tolist(self))
    with spied() as attend, _Watch() as watch:
        attend.side_effect = lambda q, *_, **__: q
        fast(tokens(4, 11), **{marks: given[marks]} if marks else {})
    assert attend.called and (watch.reads, len(lists)) == (0, int(marks is not None))
    assert not [shape for shape in watch.shapes if len(shape) > 1 and shape[-1] == shape[-2] >= 11 and shape[-1] != 24]
