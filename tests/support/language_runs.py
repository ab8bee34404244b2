"""Tiny runs of `--task lm`. Each author has a phrase, which only the id can tell."""

import json

from support.tiny_runs import m2a, save_backbone, tiny_tokenizer
from transformers import AutoModelForCausalLM

PHRASES = {"ann": "w1 w2 w3", "bo": "w4 w5", "007": "w6 w7 w8 w9"}
PROMPTS = ["good", "bad w20 w21"]
TEMPLATE = (
    "{% for m in messages %}{{ 'w30' if m.role == 'user' else 'w31' }} {{ m.content }} [MASK] {% endfor %}"
    "{% if add_generation_prompt %}w31 {% endif %}"
)
QUIET = ("--no-progress", "--precision", "fp32")
LONG = ("--epochs", 10, "--batch-size", 6, "--lr", 2e-2, "--table-lr", 1e-1)


def rows(kind, phrases=PHRASES, times=8):
    def cells(prompt, phrase):
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": phrase}]
        forms = {"text": {"text": phrase}, "pairs": {"prompt": prompt, "completion": phrase}}
        return (forms | {"chat": {"messages": turns * len(prompt.split()[:2])}})[kind]

    return [{"author": name, **cells(prompt, own)} for name, own in phrases.items() for prompt in PROMPTS] * times


def written(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def report(folder):
    return json.loads((folder / "metrics.json").read_text())


class Work:
    """Backbones, tables and runs, each made once."""

    def __init__(self, folder):
        self.folder = folder
        self.llama, self.gpt2 = (save_backbone(folder / family, family) for family in ("llama", "gpt2"))
        model = AutoModelForCausalLM.from_pretrained(self.llama)
        model.model.norm.weight.data *= 3  # A frozen head of small random weights cannot be sure of any token.
        model.save_pretrained(self.llama)
        tokenizer = tiny_tokenizer("llama")
        tokenizer.add_special_tokens({"extra_special_tokens": ["[MASK]"]})
        tokenizer.chat_template = TEMPLATE
        tokenizer.save_pretrained(self.llama)

    def table(self, kind, times=8):
        return written(self.folder / f"{kind}-{times}.jsonl", rows(kind, times=times))

    def arguments(self, kind, out, *more):
        model = self.gpt2 if kind == "text" else self.llama
        flags = ["--task", "lm", "--attribute", "author", "--rank", 8, "--evals-per-epoch", 1, "--epochs", 2, *QUIET]
        flags += ["--batch-size", 16]
        return ["train", self.table(kind), "--dev", self.table(kind, 1), "--model", model, "--out", out, *flags, *more]

    def train(self, kind, *more):
        out = self.folder / "_".join(map(str, ["run", kind, *more]))
        assert out.exists() or m2a(*self.arguments(kind, out, *more)) == 0
        return out
