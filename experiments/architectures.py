"""Wrap each of transformers' causal, masked and seq2seq architectures, built tiny, and check it against merged models.

    python -m experiments.architectures [causal/llama t5 ...] [--all-linear] [--results FILE] [--write PAGE]

With --results, what was right before is not run again. Exits with 1 if any is wrong, or fails after it was wrapped.
"""

import argparse
import copy
import json
import multiprocessing
import re
import resource
import signal
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.nn.functional as F
import transformers

import m2a
from experiments.tiny_architectures import CLASSES, build
from m2a.wrapper.layers import AdaptedLayer

IDS = torch.tensor([[2], [0], [-1], [1]])
SECONDS, BYTES = 60, 4 << 30
TOLERANCE = 1e-3
FLASH = "flash_stand_in"
MARK = "<!-- What follows is written by experiments/architectures.py. -->"


class Wrong(Exception):
    """A result differs from what it should be, and nothing was raised."""


def check(kind: str, name: str, **settings: Any) -> dict[str, str]:
    """Return the verdict: "right", "refused", "wrong", "fails", or "not built" if the plain model does not run."""
    try:
        if name == "mra":
            raise ValueError("its attention returns zeros without its CUDA kernel")
        backbone = build(kind, name)
        with torch.no_grad():
            if not _logits(backbone, _batch(kind, 6)).isfinite().all():
                raise ValueError("its logits are not finite")
    except Exception as error:
        return {"verdict": "not built", "reason": _brief(error)}
    try:
        torch.manual_seed(0)
        model = m2a.get_m2a_model(backbone, m2a.M2AConfig({"user": 3}, rank=2, **settings))
    except ValueError as error:
        return {"verdict": "refused", "reason": str(error)}
    for key, parameter in model.named_parameters():
        if key.endswith(("coarse_b", "general_b")) or key.startswith("tables."):
            parameter.data.normal_(std=0.3)
    layers = [layer for layer in backbone.modules() if isinstance(layer, AdaptedLayer)]
    result = {
        "fine": _leaves(layer.name for layer in layers if layer.fine),
        "coarse": _leaves(layer.name for layer in layers if not layer.fine),
    }
    try:
        merged = [model.merge(ids).eval() for ids in IDS]
        for length in (len(IDS), 6):  # With as many tokens as samples, a mistaken dimension raises nothing.
            _mixed_batch(model, merged, _batch(kind, length))
        if kind != "masked":
            result["generate"] = _generate(model, merged)
        result["packed"] = _packed(model, kind)
    except Exception as error:
        return {**result, "verdict": "wrong" if isinstance(error, Wrong) else "fails", "reason": _brief(error)}
    return {**result, "verdict": "right"}


def _batch(kind: str, length: int) -> dict[str, Any]:
    tokens = torch.randint(3, 60, (2, len(IDS), length), generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": tokens[0], "attention_mask": torch.ones_like(tokens[0])}
    return batch | ({"decoder_input_ids": tokens[1]} if kind == "seq2seq" else {})


def _logits(model: Any, batch: dict[str, Any], **more: Any) -> torch.Tensor:
    torch.manual_seed(0)  # Some hash their tokens at random.
    if not model.config.is_encoder_decoder:
        batch = {name: value for name, value in batch.items() if name != "decoder_input_ids"}
    return model(**batch, **more).logits


def _gap(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.detach() - expected).norm() / expected.norm())


def _mixed_batch(model: Any, merged: list[Any], batch: dict[str, Any]) -> None:
    with torch.no_grad():
        try:
            views = [_logits(plain, batch) for plain in merged]
        except Exception:
            if batch["input_ids"].shape[1] == len(IDS):  # Too short for the architecture itself.
                return
            raise
    actual, expected = _logits(model, batch, attribute_ids=IDS), torch.stack([v[row] for row, v in enumerate(views)])
    gap, effect = _gap(actual, expected), _gap(views[0], expected)
    if not gap < min(TOLERANCE, effect / 30):
        raise Wrong(f"a mixed batch is {gap:.1e} from the merged models, which are {effect:.1e} from each other")
    model.zero_grad()
    actual.sin().sum().backward()
    (table,) = model.tables.fine
    if not table.weight.grad.isfinite().all() or not table.weight.grad.any(1).all():
        raise Wrong("a user's row has no gradient, or one that is not finite")


def _generate(model: Any, merged: list[Any]) -> str:
    batch = _batch("causal", 6) | {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None}
    batch |= {"return_dict_in_generate": True, "output_logits": True}

    def logits(model: Any, **more: Any) -> torch.Tensor:
        torch.manual_seed(0)
        return torch.stack(model.generate(**copy.deepcopy(batch), **more).logits, 1).unflatten(0, (len(IDS), -1))

    for beams in (2, 1):
        try:
            expected = torch.stack([logits(plain, num_beams=beams)[row] for row, plain in enumerate(merged)])
        except Exception:
            continue
        if not (gap := _gap(logits(model, num_beams=beams, attribute_ids=IDS), expected)) < TOLERANCE:
            raise Wrong(f"generate is {gap:.1e} from the merged models")
        return "beams" if beams > 1 else "greedy"
    return "not in the plain model"


def flash_stand_in(module: Any, q: Any, k: Any, v: Any, attention_mask: Any, scaling: Any = None, **kwargs: Any) -> Any:
    """Like FlashAttention, this separates segments only if it has all four keywords and no mask."""
    token = torch.arange(q.shape[0] * q.shape[2]).view(q.shape[0], -1)
    segment = torch.zeros_like(token)
    keywords = [kwargs.get(name) for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")]
    if attention_mask is None and all(value is not None for value in keywords):
        segment = torch.searchsorted(keywords[0], token, right=True)
    visible = segment[:, None, :, None] == segment[:, None, None]
    visible = visible.tril() if getattr(module, "is_causal", False) else visible
    return F.scaled_dot_product_attention(q, k, v, visible, scale=scaling, enable_gqa=True).transpose(1, 2), None


def use_flash_stand_in(backbone: Any) -> None:
    transformers.AttentionInterface.register(FLASH, flash_stand_in)
    for module in backbone.modules():
        if isinstance(getattr(module, "config", None), transformers.PreTrainedConfig):
            module.config._attn_implementation = FLASH


@torch.no_grad()
def _packed(model: Any, kind: str) -> str:
    """Return the ways in which a packed batch is taken. In none may the first segment change the second."""
    one = _batch(kind, 12)["input_ids"][:1]
    other = torch.cat([one[:, :6] + 1, one[:, 6:]], 1)
    bounds, ways = torch.tensor([0, 6, 12], dtype=torch.int32), []
    marks = {"positions": {"position_ids": torch.arange(6).repeat(1, 2)}, "flash": {"cu_seq_lens_q": bounds}}
    marks["mask"] = marks["positions"] | {
        "attention_mask": torch.block_diag(*[torch.ones(6, 6).tril()] * 2).log()[None, None]
    }
    for way in ("positions", "mask", "flash"):
        if way == "flash":
            if not model.backbone._supports_flash_attn or getattr(model.config, "prefix_lm", False):
                break
            use_flash_stand_in(model.backbone)
        try:
            first = _logits(model, {"input_ids": one, **marks[way]}, attribute_ids=IDS[:2])
        except Exception as error:
            # An architecture that takes no mask of this form says so in its own way.
            if way == "mask" or "this batch is packed" in str(error):
                continue
            raise
        second = _logits(model, {"input_ids": other, **marks[way]}, attribute_ids=IDS[[3, 1]])
        if not (gap := _gap(first[:, 6:], second[:, 6:])) < 1e-5:
            raise Wrong(f"packed with {way}, one user moves another's logits by {gap:.1e}")
        ways.append(way)
    return ", ".join(ways)


def _leaves(names: Iterable[str]) -> str:
    """Shorten names to their last part, or to two if that says little."""
    return " ".join(dict.fromkeys(re.findall(r"[^.]+(?:\.(?:linear|dense|\d+))?$", name)[0] for name in names))


def _brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _apart(function: Callable[..., dict[str, str]], *args: Any, **kwargs: Any) -> dict[str, str]:
    """Run in a forked process, with limits on its time and memory."""
    reader, writer = multiprocessing.Pipe(duplex=False)

    def child() -> None:
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + BYTES,) * 2)
        signal.alarm(SECONDS)
        writer.send(function(*args, **kwargs))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    writer.close()
    try:
        return reader.recv()
    except EOFError:
        return {"verdict": "fails", "reason": "its process ended early"}
    finally:
        process.join()


def table(results: dict[str, dict[str, str]]) -> str:
    counts = Counter(result["verdict"] for result in results.values())
    built = len(results) - counts["not built"]
    lines = [
        f"With transformers {transformers.__version__} and PyTorch {torch.__version__.partition('+')[0]}, "
        f"{counts['right']} of {built} are right ({counts['right'] / max(1, built):.1%}), {counts['refused']} refused "
        f"when wrapped, {counts['wrong']} wrong and {counts['fails']} failing later.",
        "",
        "| Kind | Packed by | Model types |",
        "|---|---|---|",
    ]
    alike: dict[tuple[str, ...], list[str]] = {}
    for key, result in results.items():
        if result["verdict"] == "right":
            kind, name = key.split("/")
            alike.setdefault((kind, result["packed"] or "none"), []).append(name)
    lines += [f"| {kind} | {packed} | {', '.join(names)} |" for (kind, packed), names in sorted(alike.items())]
    for text, field, value in (
        ("Refused, with the reason, when wrapped", "verdict", "refused"),
        ("**Wrong**", "verdict", "wrong"),
        ("**Failing**", "verdict", "fails"),
        ("`generate` is not checked where the plain tiny model's own fails", "generate", "not in the plain model"),
        ("Not checked, because the plain model could not be built tiny or run on text alone", "verdict", "not built"),
    ):
        if keys := [key for key, result in results.items() if result.get(field) == value]:
            lines += ["", f"{text} ({len(keys)}): {', '.join(keys)}."]
    return "\n".join(lines) + "\n"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="model types, or kind/type; these are always run again")
    parser.add_argument("--all-linear", action="store_true", help="adapt every linear layer, for each user too")
    parser.add_argument("--results", type=Path, help="a JSON file that keeps the verdicts")
    parser.add_argument("--write", type=Path, help="the page whose table to replace")
    args = parser.parse_args(argv)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)  # A pool of threads does not survive a fork.
    check("causal", "llama")  # What this imports, no child has to.

    settings = dict.fromkeys(("fine_targets", "coarse_targets") if args.all_linear else (), "all-linear")
    results = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    for kind, name in ((kind, name) for kind, names in CLASSES.items() for name in names):
        key = f"{kind}/{name}"
        if {key, name} & set(args.names) if args.names else results.get(key, {}).get("verdict") != "right":
            results[key] = _apart(check, kind, name, **settings)
            print(key, *(f"{name}: {value};" for name, value in results[key].items()), flush=True)
            if args.results:
                args.results.write_text(json.dumps(results, indent=1))
    text = table(dict(sorted(results.items())))
    print(text.partition("\n")[0])
    if args.write:
        args.write.write_text(f"{args.write.read_text().partition(MARK)[0]}{MARK}\n\n{text}")
    return int(any(result["verdict"] in ("wrong", "fails") for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
