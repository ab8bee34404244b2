"""Every way to compute one case, on the same tensors, checked for equal results."""

import importlib.util
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from m2a.bench import rivals
from m2a.bench.cases import Case
from m2a.bench.timing import Step
from m2a_kernels import Kron, LoRA, Projection, factor_shapes, m2a_projections
from m2a_kernels.backends import FAST, refusal
from m2a_kernels.call import shape_of

OURS = "m2a"
BEST_PYTORCH = ("eager", "eager, folded", "eager, thin", "eager, grouped", "compiled")
Forward = Callable[[], Tensor]


def labelled(backend: str) -> dict[str, str]:
    """Return a backend's schedules by their contenders' names. One without a choice works beside the library's GEMM."""
    return {f"{backend} {'beside' if name == 'auto' else name}": name for name in FAST[backend].schedules}


def explain(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


class Contenders:
    """The forward pass of each contender, by name.

    Args:
        quick: leave out the rivals that take long to set up or to run: compiled, dense and PEFT
        backends: also time each backend and schedule by name

    Attributes:
        failures: what went wrong with each backend or schedule that is left out because it raised or disagreed
    """

    def __init__(self, case: Case, device: torch.device, *, quick: bool = False, backends: bool = False) -> None:
        self.failures: dict[str, str] = {}
        if case.dropout:  # Each library draws its own masks, so the same contenders are compared without dropout.
            self.failures = Contenders(replace(case, dropout=0.0), device, quick=quick, backends=backends).failures
        self.case, self.device = case, device
        self._draw()
        x, weight, bias, lora = self.x, self.weight, self.bias, self.lora
        full = {OURS: partial(self._ours, self.whole)} | (self._lora_rivals if case.lora_each else self._kron_rivals)(
            quick
        )
        plain: dict[str, Forward] = {}
        if lora:
            plain = {
                "lora": partial(rivals.plain_lora, x, weight, bias, lora),
                "m2a, no ids": partial(self._ours, Projection(weight, bias, lora)),
            }
        if not quick and weight is not None and importlib.util.find_spec("peft"):
            plain["peft"] = self._peft()
        if not case.dropout:
            self._check_equal(full)
            self._check_equal(plain)
        if backends:
            full |= self._sound(self._backends(), full["eager"])
        self.forwards = full | plain | ({} if weight is None else {"frozen": partial(F.linear, x, weight, bias)})

    def steps(self, *, backward: bool = True) -> dict[str, Step]:
        return {name: partial(self._step, forward, backward) for name, forward in self.forwards.items()}

    def _step(self, forward: Forward, backward: bool) -> list[Tensor | None]:
        with torch.set_grad_enabled(self.case.training):
            y = forward()
        if not (backward and self.case.training):
            return [y]
        return [y, *torch.autograd.grad(y, self.leaves, self.dy, allow_unused=True)]

    def _draw(self) -> None:
        case, generator = self.case, torch.Generator().manual_seed(0)
        width, rows = case.width, case.batch if case.lora_each else max(case.batch, 64)
        p, q, m, n = factor_shapes(width, width, case.side)
        self.leaves: list[Tensor] = []

        def draw(*shape: int, fan_in: int = 1, trains: bool = True) -> Tensor:
            values = (torch.randn(shape, generator=generator) * fan_in**-0.5).to(self.device, case.dtype)
            parameter = nn.Parameter(values, requires_grad=trains and case.training)
            self.leaves += [parameter] * trains
            return parameter

        def ids() -> Tensor:
            if case.ids == "zipf":
                return torch.multinomial(1 / torch.arange(1, rows + 1), case.batch, True, generator=generator)
            chosen = torch.randperm(rows, generator=generator)[: case.batch]
            return chosen if case.ids == "different" else chosen[:1].repeat(case.batch)

        self.x = draw(case.batch, case.seq, width)
        self.dy = draw(case.batch, case.seq, width, trains=False).detach()
        self.weight = draw(width, width, fan_in=width, trains=False) if case.part == "layer" else None
        self.bias = draw(width, trains=False) if case.part == "layer" else None
        self.lora = [
            LoRA(draw(case.rank, width, fan_in=width), draw(width, case.rank, fan_in=case.rank), 0.5, case.dropout)
            for _ in range(case.part != "kron")
        ]
        if case.lora_each:
            a, b = draw(rows, case.rank, width, fan_in=width), draw(rows, width, case.rank, fan_in=case.rank)
            self.whole = Projection(self.weight, self.bias, [LoRA(a, b, 0.5, ids=ids().to(self.device))])
            return
        kron = [
            Kron(draw(p, m, fan_in=p), draw(rows, q, n, fan_in=q), ids().to(self.device), 0.5 / case.attributes)
            for _ in range(case.attributes)
        ]
        self.whole = Projection(self.weight, self.bias, self.lora, kron)

    def _kron_rivals(self, quick: bool) -> dict[str, Forward]:
        case, rival = (
            self.case,
            partial(rivals.best_pytorch, self.x, self.weight, self.bias, self.lora, self.whole.kron),
        )
        forwards = {"eager": rival, "eager, folded": partial(rival, rivals.folded_kron)}
        if case.side:
            forwards["eager, thin"] = partial(rival, rivals.thin_kron)
        if not quick and case.batch * case.width**2 <= 2**27:  # half a gigabyte for each copy of the matrices
            forwards["dense"] = partial(rival, rivals.dense_kron)
        return {**forwards, **({} if quick else self._compiled(forwards.get("eager, thin", rival)))}

    def _lora_rivals(self, quick: bool) -> dict[str, Forward]:
        assert self.weight is not None
        case, arguments = self.case, (self.x, self.weight, self.bias, self.whole.lora[0])
        rival = partial(rivals.gathered_lora, *arguments)
        forwards: dict[str, Forward] = {"eager": rival}
        if case.dtype == torch.bfloat16 and case.seq % 8 == 0 and case.rank % 8 == 0:  # what the grouped GEMM takes
            ends = torch.arange(1, case.batch + 1, dtype=torch.int32, device=self.device) * case.seq
            forwards["eager, grouped"] = partial(rivals.grouped_lora, *arguments, ends)
        if not quick:
            forwards |= self._compiled(rival) | {"a pass each": partial(rivals.lora_in_turn, *arguments)}
        return forwards

    def _ours(self, projection: Projection, backend: str = "auto", schedule: str = "auto") -> Tensor:
        return m2a_projections(self.x, [projection], backend=backend, schedule=schedule)[0]

    def _backends(self) -> dict[str, Forward]:
        shapes = (shape_of(self.case.width, self.whole),)
        forwards: dict[str, Forward] = {"reference": partial(self._ours, self.whole, "reference")}
        for name, backend in FAST.items():
            if backend.device == self.device.type and refusal(name, self.device, self.case.dtype, shapes) is None:
                for label, schedule in labelled(name).items():
                    if schedule != "inside" or self.weight is not None:
                        forwards[label] = partial(self._ours, self.whole, name, schedule)
        return forwards

    def _sound(self, forwards: dict[str, Forward], yardstick: Forward) -> dict[str, Forward]:
        """A fault in a schedule that `auto` does not use should not cost the times of all the others."""
        for name, forward in forwards.items():
            try:
                if self.case.dropout:
                    self._step(forward, True)
                else:
                    self._check_equal({"eager": yardstick, name: forward})
            except Exception as error:
                self.failures[name] = explain(error)
        return {name: forward for name, forward in forwards.items() if name not in self.failures}

    def _compiled(self, rival: partial[Tensor]) -> dict[str, Forward]:
        torch.compiler.reset()  # Past eight shapes of one function, the compiler would silently run it eagerly.
        compiled = torch.compile(rival.func, fullgraph=True, dynamic=False)
        forward = partial(compiled, *rival.args)
        try:
            self._step(forward, True)
        except torch._dynamo.exc.TorchDynamoException as error:
            warnings.warn(f"timing without the compiled rival, which failed to build: {error}", stacklevel=1)
            return {}
        return {"compiled": forward}

    def _peft(self) -> Forward:
        import peft

        (term,), width = self.lora, self.case.width
        base = nn.Linear(width, width, device=self.device, dtype=self.case.dtype)
        alpha = round(term.scale * len(term.a))
        config = peft.LoraConfig(r=len(term.a), lora_alpha=alpha, lora_dropout=term.dropout, target_modules=["0"])
        layer: Any = peft.inject_adapter_in_model(config, nn.Sequential(base)).get_submodule("0")
        layer.base_layer.weight, layer.base_layer.bias = self.weight, self.bias
        layer.lora_A["default"].weight, layer.lora_B["default"].weight = term.a, term.b
        return partial(layer, self.x)

    def _check_equal(self, forwards: dict[str, Forward]) -> None:
        """Compare the output and every gradient."""
        limit = 1e-5 if self.case.dtype == torch.float32 else 5e-2
        results = {name: self._step(forward, True) for name, forward in forwards.items()}
        expected = next(iter(results.values()), [])
        for name, actual in results.items():
            for left, right in zip(actual, expected, strict=True):
                if left is None and right is None:
                    continue
                if left is None or right is None or not (left - right).float().norm() <= limit * right.float().norm():
                    raise RuntimeError(f"{name} and {next(iter(results))} give different results for {self.case}")
