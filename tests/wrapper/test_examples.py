"""Both examples, at a tiny size."""

import runpy
from pathlib import Path

from support.tiny_models import tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_each_user_of_the_language_model_gets_their_own_answer(tmp_path):
    example = runpy.run_path(str(EXAMPLES / "personal_lm.py"))
    texts = {user: example["PROMPT"] + answer for user, answer in example["ANSWERS"].items()}
    words = ["<pad>", "<unk>", "</s>", *sorted(set(" ".join(texts.values()).split()))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>").save_pretrained(tmp_path)
    tiny_model("llama", "clm", vocab_size=len(words)).save_pretrained(tmp_path)
    assert example["main"](["--model", str(tmp_path), "--steps", "80", "--lr", "0.01"]) == texts


def test_ids_help_a_model_that_is_not_from_hugging_face():
    errors = runpy.run_path(str(EXAMPLES / "own_model.py"))["main"](["--steps", "200"])
    assert errors["with ids"] < 0.5 * errors["without ids"]
