"""Teach one language model a different answer for each user, then generate for all of them in one batch.

python examples/personal_lm.py
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import m2a

PROMPT = "My favourite thing to do is"
# Made-up users. The prompt is the same for all, so only the id can tell the model what to say.
ANSWERS = {
    "sailor": " to sail across the bay.",
    "baker": " baking bread before dawn.",
    "climber": " a long climb in winter.",
}


def main(argv: list[str] | None = None) -> dict[str, str]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--lr", type=float, default=1e-3)
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    backbone = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    model = m2a.get_m2a_model(backbone, m2a.M2AConfig(attributes={"user": list(ANSWERS)}, rank=16))
    optimizer = m2a.create_optimizer(model, lr=args.lr, table_lr=10 * args.lr, max_grad_norm=1.0)

    ids = model.encode_ids(user=list(ANSWERS))
    texts = [PROMPT + answer + tokenizer.eos_token for answer in ANSWERS.values()]
    batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt").to(device)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    model.train()
    for step in range(1, args.steps + 1):
        loss = model(batch.input_ids, batch.attention_mask, attribute_ids=ids, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    prompts = tokenizer([PROMPT] * len(ANSWERS), return_tensors="pt").to(device)
    output = model.eval().generate(
        prompts.input_ids,
        attention_mask=prompts.attention_mask,
        attribute_ids=ids,
        max_new_tokens=12,
        do_sample=False,
        pad_token_id=tokenizer.pad_token_id,
    )
    generated = dict(zip(ANSWERS, tokenizer.batch_decode(output, skip_special_tokens=True), strict=True))
    for user, text in generated.items():
        print(f"{user:>8}: {text}")
    return generated


if __name__ == "__main__":
    main()
