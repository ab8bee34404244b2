"""`--task lm` from a table to an exported author."""

import json
import math
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
import torch
from peft import PeftModel
from support.language_runs import LONG, PHRASES, PROMPTS, QUIET, TEMPLATE, Work, report, rows, written
from support.packed_calls import spied
from support.tiny_runs import m2a, save_backbone, spelling_tokenizer, tiny_tokenizer, weights
from support.wrapped_models import assert_same
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from experiments.tiny_architectures import build
from m2a import load
from m2a.data.chats import ChatEncoder
from m2a.training import M2ATrainer


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return Work(tmp_path_factory.mktemp("lm"))


@pytest.fixture
def generate(tmp_path):
    def texts(run, records, *flags):
        assert (
            m2a("generate", run, written(tmp_path / "in.jsonl", records), "--out", tmp_path / "out.jsonl", *flags) == 0
        )
        result = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
        assert [list(row) for row in result] == [[*record, "generated"] for record in records]
        return [row["generated"] for row in result]

    return texts


@pytest.fixture
def evaluate(capsys):
    def scores(run, table, *flags):
        capsys.readouterr()
        assert m2a("evaluate", run, table, "--json", *flags) == 0
        return json.loads(capsys.readouterr().out)

    return scores


def in_peft(backbone, folder, prompt, **options):
    """Generate as the manual says."""
    notes, tokenizer = json.loads((folder / "m2a_export.json").read_text()), AutoTokenizer.from_pretrained(backbone)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(backbone, **options), folder)
    for module in model.modules():  # With bf16 instructions, bitsandbytes would repack, which needs wider layers.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    if notes["chat"]:
        turns = [{"role": "user", "content": prompt}]
        batch = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    else:
        batch = tokenizer(notes["prefix"] + prompt, return_tensors="pt")
    output = model.generate(**batch, max_new_tokens=12, do_sample=False, eos_token_id=notes["eos_token_id"])
    return tokenizer.decode(output[0, batch.input_ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("kind", ["text", "pairs", "chat"])
def test_each_author_writes_their_phrase_and_stops_also_in_peft(work, generate, kind, tmp_path, capsys):
    run = work.train(kind, *LONG)
    records = [{"author": name} for name in PHRASES for _ in PROMPTS] if kind == "text" else rows(kind, times=1)
    assert generate(run, records) == [phrase for phrase in PHRASES.values() for _ in PROMPTS]
    assert "had not ended" not in capsys.readouterr().out

    assert m2a("export", run, "--id", "author=007", "--out", tmp_path / "007") == 0
    backbone, unseen = work.gpt2 if kind == "text" else work.llama, ["w6", "w40 w41 bad w42", "w43 w44"]
    ours = generate(run, [{"author": "007", "prompt": prompt} for prompt in unseen], "--max-new-tokens", 12)
    assert [text.strip() for text in ours] == [in_peft(backbone, tmp_path / "007", prompt) for prompt in unseen]
    assert in_peft(backbone, tmp_path / "007", "" if kind == "text" else "good") == PHRASES["007"]


@pytest.mark.parametrize("kind", ["text", "pairs", "chat"])
def test_a_learned_token_alone_tells_the_authors_apart_also_in_peft(work, generate, kind, tmp_path):
    token = "[MASK]" if kind == "chat" else "[UNK]"
    run = work.train(kind, *LONG[:6], "--no-speed-up", "--no-fine", "--id-token", token)
    model, prompt = load(run), "" if kind == "text" else "good"
    assert model.tables.fine[0].weight.shape == (3, model.config.hidden_size)
    assert generate(run, [{"author": name, "prompt": prompt} for name in PHRASES]) == list(PHRASES.values())
    assert m2a("export", run, "--id", "author=bo", "--out", tmp_path / "bo") == 0
    assert in_peft(work.gpt2 if kind == "text" else work.llama, tmp_path / "bo", prompt) == PHRASES["bo"]


def test_a_learned_token_must_be_in_the_chat_template(work, tmp_path, capsys):
    assert m2a(*work.arguments("chat", tmp_path / "run", "--id-token", "[UNK]")) == 1
    assert "a token that the chat template itself writes" in capsys.readouterr().err


def test_the_perplexity_is_that_of_the_answers_and_their_ends(work, evaluate, capsys):
    run, table = work.train("pairs", *LONG), work.table("pairs", 1)
    model, tokenizer = load(run), tiny_tokenizer("llama")

    def loss(hide):
        total = 0.0
        for row in rows("pairs", times=1):
            prompt, answer = tokenizer(row["prompt"]).input_ids, [*tokenizer(row["completion"]).input_ids, 2]
            labels, ids = torch.tensor([[-100] * len(prompt) + answer]), {"author": [None if hide else row["author"]]}
            total += len(answer) * model(torch.tensor([prompt + answer]), labels=labels, attribute_ids=ids).loss.item()
        return total / 24

    scores, trained = evaluate(run, table, "--by", "author"), report(run)
    assert (scores["tokens"], scores["rows"], scores["by"]["bo"]["tokens"]) == (24, 6, 6)
    for own, view, hide in ((scores, "personal", False), (scores["ids_hidden"], "general", True)):
        assert own["log_loss"] == pytest.approx(loss(hide), rel=1e-4)
        assert own["perplexity"] == pytest.approx(math.exp(own["log_loss"]))
        assert trained["dev"][view]["perplexity"] == pytest.approx(own["perplexity"], rel=1e-4)
    assert scores["ids_hidden"]["lead"] > 0.1
    assert evaluate(run, table, "--general")["log_loss"] == pytest.approx(loss(True), rel=1e-4)
    with model.disable_adapter():
        assert trained["baselines"]["pretrained"]["log_loss"] == pytest.approx(loss(True), rel=1e-4)
    assert m2a("evaluate", run, table) == 0
    assert [line[:15].strip() for line in capsys.readouterr().out.splitlines()[1:]] == [
        "all, with ids",
        "all, ids hidden",
    ]


@pytest.mark.renders
def test_the_defaults_are_narrow_and_sped_up_and_a_dev_set_is_set_aside(work, tmp_path, capsys):
    texts = ["", *(" ".join([f"w{n}"] * (1 + n % 4)) for n in range(38)), "good " * 99]
    pd.DataFrame({"body": texts, "author": ["ann", "bo"] * 20}).to_csv(tmp_path / "posts.csv", index=False)
    flags = ["--task", "lm", "--text", "body", "--attribute", "author", "--model", work.llama, "--precision", "fp32"]
    with spied() as attend:
        assert m2a("train", tmp_path / "posts.csv", *flags, "--out", tmp_path / "run") == 0
    out, err = capsys.readouterr()
    assert attend.called and load(tmp_path / "run").m2a_config.kron_side == 4
    assert report(tmp_path / "run")["rows"] == {"train": 35, "dev": 4, "unused": 1}
    assert "1 training rows have no text" in err and "more than the run's --max-length of 80" in err
    assert "perplexity" in out and "before training" in out and (tmp_path / "run/metrics.png").stat().st_size


def test_with_no_attribute_it_is_a_plain_lora(work, evaluate, generate, tmp_path):
    flags = ["--task", "lm", "--model", work.llama, "--epochs", 1, *QUIET, "--out", tmp_path / "run"]
    assert m2a("train", work.table("pairs"), *flags) == 0
    assert evaluate(tmp_path / "run", work.table("pairs", 1))["ids_hidden"] is None
    assert len(generate(tmp_path / "run", [{"prompt": "good"}], "--max-new-tokens", 2)[0].split()) <= 2


def test_a_conversation_that_the_template_splits_is_still_one_row(work, evaluate, tmp_path):
    backbone, tokenizer = save_backbone(tmp_path / "backbone", "llama"), tiny_tokenizer("llama")
    tokenizer.chat_template = TEMPLATE.replace("[MASK] ", "")
    tokenizer.save_pretrained(backbone)
    assert m2a(*work.arguments("chat", tmp_path / "run", "--model", backbone)) == 0
    scores, dev = evaluate(tmp_path / "run", work.table("chat", 1)), report(tmp_path / "run")["dev"]["personal"]
    assert (scores["rows"], scores["tokens"]) == (dev["rows"], dev["tokens"]) == (6, 36)
    assert scores["log_loss"] == pytest.approx(dev["log_loss"], rel=1e-4)


def test_an_author_is_added_and_removed(work, generate, evaluate, tmp_path):
    run, new = work.train("pairs", *LONG), written(tmp_path / "new.jsonl", rows("pairs", {"cy": PHRASES["bo"]}, 4))
    assert m2a("adapt", run, new, "--epochs", 4, "--out", tmp_path / "more", *QUIET) == 0
    records = [{"author": name, "prompt": "good"} for name in ("ann", "007", "cy")]
    assert generate(tmp_path / "more", records) == [PHRASES[name] for name in ("ann", "007", "bo")]
    after = weights(tmp_path / "more")
    assert all(torch.equal(after[name][: len(own)], own) for name, own in weights(run).items())
    assert m2a("remove", tmp_path / "more", "author", "cy", "--out", tmp_path / "less") == 0
    scores = evaluate(tmp_path / "less", new)
    assert scores["unknown_ids"] == {"author": 8} and scores["log_loss"] == scores["ids_hidden"]["log_loss"]


def test_decoding(work, generate, capsys):
    run = work.train("pairs")
    records = [{"author": "ann", "prompt": "good " * length} for length in (1, 78, 5, 2)]
    alone = generate(run, records, "--max-new-tokens", 6, "--batch-size", 1)
    assert generate(run, records, "--max-new-tokens", 6) == alone
    assert len(alone[1].split()) <= 2 < max(len(text.split()) for text in alone)
    assert "texts had not ended" in capsys.readouterr().out
    drawn = [generate(run, records, "--max-new-tokens", 6, "--temperature", 1, "--seed", seed) for seed in (0, 0, 1)]
    assert alone != drawn[0] == drawn[1] != drawn[2]


@pytest.mark.parametrize("flag", ["--gradient-checkpointing", "--no-speed-up"])
def test_the_result_does_not_depend_on(work, flag, monkeypatch):
    usual, recomputing, step = work.train("pairs"), set(), M2ATrainer.training_step

    def spy(trainer, *arguments):
        recomputing.add(trainer.model.backbone.is_gradient_checkpointing)
        return step(trainer, *arguments)

    monkeypatch.setattr(M2ATrainer, "training_step", spy)
    assert_same(weights(work.train("pairs", flag)), weights(usual), 1e-3)
    assert recomputing == {flag == "--gradient-checkpointing"}


@pytest.mark.parametrize(
    "flags",
    [
        "--storage projected --id-dim 4 --multi-valued author",
        "--fine-kind lora --fine-rank 2 --separation-epochs 1",
        pytest.param("--train-backbone --accumulate 2", marks=pytest.mark.exhaustive),
        pytest.param("--precision bf16", marks=pytest.mark.exhaustive),
    ],
)
def test_other_settings_save_the_model_that_was_scored(work, evaluate, generate, flags):
    run = work.train("pairs", "--lr", 2e-2, *flags.split())
    scores, dev = evaluate(run, work.table("pairs", 1)), report(run)["dev"]
    tolerance = 3e-2 if "bf16" in flags else 1e-4
    assert scores["log_loss"] == pytest.approx(dev["personal"]["log_loss"], rel=tolerance)
    assert scores["ids_hidden"]["log_loss"] == pytest.approx(dev["general"]["log_loss"], rel=tolerance)
    records = rows("pairs", times=1)
    assert generate(run, records, "--max-new-tokens", 3) == generate(
        run, records, "--max-new-tokens", 3, "--batch-size", 1
    )


@pytest.mark.parametrize("name", ["opt", "mamba2", "falcon_mamba", "llama4_text"])
def test_unusual_backbones_train_from_a_folder(work, generate, evaluate, name, tmp_path, capsys):
    """Mamba-2's settings hold an infinity, and PEFT takes no LoRA on any Mamba's `out_proj`."""
    build("causal", name).save_pretrained(tmp_path / name)
    tiny_tokenizer("llama").save_pretrained(tmp_path / name)
    run = tmp_path / "run"
    assert m2a(*work.arguments("pairs", run, "--model", tmp_path / name, "--no-speed-up", "--epochs", 1)) == 0
    dev = report(run)["dev"]["personal"]
    assert evaluate(run, work.table("pairs", 1))["log_loss"] == pytest.approx(dev["log_loss"], rel=1e-4)
    (text,) = generate(run, [{"author": "ann", "prompt": "good"}], "--max-new-tokens", 12)
    refused = m2a("export", run, "--id", "author=ann", "--out", tmp_path / "ann")
    assert refused == (name == "falcon_mamba") == ("PEFT refuses a LoRA" in capsys.readouterr().err)
    assert refused or in_peft(tmp_path / name, tmp_path / "ann", "good") == text


def test_a_table_with_two_kinds_of_text_says_which_is_learned(work, tmp_path, capsys):
    table = written(tmp_path / "both.jsonl", [a | b for a, b in zip(rows("text"), rows("chat"), strict=True)])
    assert m2a("train", table, "--task", "lm", "--model", work.llama, "--epochs", 0.1, "--out", tmp_path / "run") == 0
    assert "learning from column 'text', and not from 'messages'" in capsys.readouterr().err


def test_prompts_that_are_messages_are_answered_as_such(work, generate):
    records = [{"author": name, "prompt": [{"role": "user", "content": "good"}]} for name in PHRASES]
    with mock.patch.object(ChatEncoder, "prompt", autospec=True, side_effect=ChatEncoder.prompt) as asked:
        assert generate(work.train("chat", *LONG), records) == list(PHRASES.values())
    assert [call.args[1] for call in asked.call_args_list] == [record["prompt"] for record in records]


def test_messages_are_not_learned_as_their_json(work, tmp_path, capsys):
    chats = [row["messages"] for row in rows("chat", times=1)]
    table = written(tmp_path / "in.jsonl", [{"prompt": own[:1], "completion": own[1:2]} for own in chats])
    assert m2a("train", table, "--task", "lm", "--model", work.llama, "--out", tmp_path / "run") == 1
    assert "train with --messages" in capsys.readouterr().err


def test_a_completion_keeps_its_first_space_from_a_csv_file_to_the_generated_text(work, generate, evaluate, tmp_path):
    backbone, table = shutil.copytree(work.llama, tmp_path / "backbone"), tmp_path / "pairs.csv"
    spelling_tokenizer().save_pretrained(backbone)
    endings = {"ann": " b", "bo": "c"}
    records = [{"author": name, "prompt": "a", "completion": own} for name, own in endings.items()]
    pd.DataFrame(records * 12).to_csv(table, index=False)
    flags = ["--task", "lm", "--attribute", "author", "--model", backbone, "--evals-per-epoch", 1, *LONG, *QUIET]
    assert m2a("train", table, "--dev", table, *flags, "--epochs", 6, "--out", tmp_path / "run") == 0
    assert generate(tmp_path / "run", records) == list(endings.values())
    assert evaluate(tmp_path / "run", table)["tokens"] == report(tmp_path / "run")["dev"]["personal"]["tokens"] == 60


def test_a_resumed_run_is_an_unbroken_one(work, tmp_path, monkeypatch):
    whole, steps, step = work.train("pairs"), [], M2ATrainer.training_step

    def interrupted(trainer, *arguments):
        steps.append(trainer.state.global_step)
        if len(steps) == 5:
            raise KeyboardInterrupt
        return step(trainer, *arguments)

    monkeypatch.setattr(M2ATrainer, "training_step", interrupted)
    assert m2a(*work.arguments("pairs", tmp_path / "run")) == 130
    assert m2a(*work.arguments("pairs", tmp_path / "run", "--resume")) == 0
    assert steps[5:] == [3, 4, 5] and report(tmp_path / "run")["dev"] == report(whole)["dev"]
    assert_same(weights(tmp_path / "run"), weights(whole), 0)


@pytest.mark.parametrize("kind", ["pairs", pytest.param("text", marks=pytest.mark.exhaustive)])
def test_a_backbone_in_4_bits(work, generate, evaluate, kind, tmp_path):
    pytest.importorskip("bitsandbytes")
    run = work.train(kind, *LONG, "--load-in-4bit", "--gradient-checkpointing")
    assert any(type(module).__name__ == "Linear4bit" for module in load(run).modules())
    expected = report(run)["dev"]["personal"]["log_loss"]
    assert evaluate(run, work.table(kind, 1))["log_loss"] == pytest.approx(expected, rel=1e-3)
    prompt, backbone = ("", work.gpt2) if kind == "text" else ("good", work.llama)
    assert generate(run, [{"author": "ann", "prompt": prompt}]) == [PHRASES["ann"]]
    assert m2a("export", run, "--id", "author=ann", "--out", tmp_path / "ann") == 0
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    assert (
        in_peft(backbone, tmp_path / "ann", prompt, quantization_config=four_bits, device_map="cpu") == PHRASES["ann"]
    )


@pytest.mark.exhaustive
def test_two_processes_equal_one_with_twice_the_batch(work, tmp_path):
    flags = ("--hide-rate", 0, "--general-weight", 0.5, "--kl-weight", 0.5)
    one, arguments = work.train("chat", *flags), work.arguments("chat", tmp_path / "two", *flags, "--batch-size", 8)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} -m m2a".split()
    local = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *launch, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, env=local)
    assert done.returncode == 0, done.stderr
    two = report(tmp_path / "two")
    assert two["processes"] == 2
    for name in ("log_loss", "tokens"):
        assert two["dev"]["personal"][name] == pytest.approx(report(one)["dev"]["personal"][name], rel=1e-3)
    assert_same(weights(tmp_path / "two"), weights(one), 2e-3)
    assert json.loads((one / "run.json").read_text())["settings"]["token_kl_weight"] == 0.5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--label stars", "--label is for a classifier"),
        ("--messages m --prompt p", "learns from one of these"),
        ("--task regression --prompt p", "add --task lm"),
        ("--prompt question", "no column 'question'"),
        ("--messages completion", "line 1: 'w1 w2 w3' is no conversation"),
        ("--preset paper", "recipe for classifiers"),
        ("--preset votes", "recipe for classifiers"),
        ("--logit-factors 4", "does nothing in --task lm"),
        ("--fine-targets task-head", "has no such layer"),
        ("--fine-targets q_proj --no-fine", "leave out --no-fine"),
        ("--coarse-targets q_proj --coarse none", "leave out --coarse none"),
        ("--id-token w1", "expected a special token"),
        ("--id-token [UNK] --fine-kind lora", "does not go with --fine-kind lora"),
        ("--lm-weight 1", "does nothing in --task lm"),
        ("--bias-lr 1", "does nothing in --task lm"),
        ("--logit-bias", "has no classes"),
        ("--id-dim 4", "needs --storage projected"),
        ("--best-by accuracy", "has no accuracy"),
        ("--load-in-4bit --train-backbone", "cannot train"),
        ("--max-length 1", "leaves no room"),
        ("--model {bert}", "needs a model that predicts the next token"),
        ("--model {headless}", "partly random: lm_head.weight"),
    ],
)
def test_what_train_refuses(work, backbone, tmp_path, capsys, flags, message):
    headless = save_backbone(tmp_path / "headless", "llama", lm_head=False) if "headless" in flags else None
    flags = flags.format(bert=backbone, headless=headless).split()
    capsys.readouterr()
    assert m2a(*work.arguments("pairs", tmp_path / "run", *flags)) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("command", "record", "message"),
    [
        ("predict", {}, "use m2a generate"),
        ("generate", {"generated": "x"}, "already has a column 'generated'"),
        ("generate", {"prompt": "good " * 80}, "line 1: the prompt has 80 tokens"),
        ("generate", {"prompt": [{"role": "user", "content": "good"}]}, "'prompt' holds lists of messages"),
        ("generate --prompt question", {}, "no column 'question'"),
        ("generate --top-p 0.5", {}, "needs a --temperature"),
    ],
)
def test_what_the_other_commands_refuse(work, tmp_path, capsys, command, record, message):
    table = written(tmp_path / "in.jsonl", [{"author": "ann", "prompt": "good"} | record])
    assert m2a(*command.split(), work.train("pairs"), table, "--out", tmp_path / "out.csv") == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out.csv").exists()


def test_the_manuals_commands_run_and_its_export_writes_the_same_text(work, tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    page = (Path(__file__).parents[2] / "docs/language-models.md").read_text()
    page = re.sub(r"distilbert/distilgpt2|HuggingFaceTB/[\w-]+", work.llama, page).replace("Fix", "w3")
    page = page.replace("<|im_start|>", "[MASK]")
    monkeypatch.chdir(tmp_path)
    texts = [{"text": f"w{n} good", "author": ("a0122", "a0127")[n % 2]} for n in range(20)]
    for name in ("train.csv", "test.csv"):
        pd.DataFrame(texts).to_csv(name, index=False)
    script = "".join(re.findall(r"^```sh\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    commands = re.findall(r"^m2a (.*)", script, re.MULTILINE)
    subprocess.run(["sh", "-ec", re.sub(r"(?m)^(m2a|torchrun) .*", "", script)], check=True)  # It writes the tables.
    assert len(commands) == 11 and [m2a(*shlex.split(command)) for command in commands] == [0] * len(commands)
    (snippet,), names = re.findall(r"^```py\n(.*?)^```", page, re.MULTILINE | re.DOTALL), {}
    exec(snippet, names)
    assert names["text"] == "w3" + pd.read_csv("likeliest.csv")["generated"][0]


def test_a_classifier_does_not_generate(run, data, tmp_path, capsys):
    assert m2a("generate", run, data / "small.csv", "--out", tmp_path / "out.csv") == 1
    assert "use m2a predict" in capsys.readouterr().err
