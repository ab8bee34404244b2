"""The shapes and options on which backends are compared with the dense formula."""

from dataclasses import dataclass, replace

from m2a_kernels.factors import factor_shapes

Shape = tuple[int, int, int, int]  # p, q, m, n


@dataclass(frozen=True)
class Output:
    """One projection. `source` is "weight", "transposed", "base" or "none"; `gated` lists the gated LoRA terms.

    `tables` has, for the first LoRA terms, the factors that have a row for each id: "ab", "a", "b" or "".
    """

    d_out: int
    ranks: tuple[int, ...] = ()
    kron: tuple[Shape, ...] = ()
    source: str = "weight"
    bias: bool = True
    gated: tuple[int, ...] = ()
    dropout: float = 0.0
    tables: tuple[str, ...] = ()


@dataclass(frozen=True)
class Case:
    """A call. `lengths` has each sample's tokens; `frozen` names the tensors that get no gradient."""

    d_in: int
    outputs: tuple[Output, ...]
    lengths: tuple[int, ...] = (9, 9, 9, 9)
    packed: bool = False
    fp32_factors: bool = False
    frozen: tuple[str, ...] = ()
    ids: tuple[int, ...] = (2, -1, 0, 2, 4, 1)  # repeated to fill the batch, and rotated for each further term


_SMALL = (8, 6, 6, 8)
_TWO = Output(48, (8,), (_SMALL, _SMALL))
_GATED = Output(48, (8, 5), (_SMALL, _SMALL), gated=(1,))
_DROPPED = Output(48, (8, 5), (_SMALL,), gated=(1,), dropout=0.25)
_PAPER = (32, 24, 24, 32)


def thin(case: Case) -> Case:
    """Return the case with a LoRA for each id in place of each first LoRA term, and with narrow Kronecker factors."""
    outputs = [
        replace(output, tables=("ab",), kron=(factor_shapes(case.d_in, output.d_out, 4),) * len(output.kron))
        for output in case.outputs
    ]
    return replace(case, outputs=tuple(outputs))


CASES = {
    "padded": Case(48, (_TWO,)),
    "packed": Case(48, (_GATED,), (0, 5, 1, 0, 19, 3, 0), packed=True),
    "one_token": Case(48, (_GATED,), (1,) * 19),
    "long_segments": Case(48, (_TWO,), (150, 150, 150)),
    "long_packed": Case(48, (_DROPPED,), (140, 0, 3, 70), packed=True),
    "paper_shape": Case(768, (Output(768, (16,), (_PAPER, _PAPER)),), (5, 5, 5)),
    "odd_widths": Case(35, (Output(33, (3,), ((7, 5, 3, 11),)),)),
    "prime_widths": Case(37, (Output(29, (1,), ((37, 1, 1, 29), (1, 37, 29, 1)), bias=False),)),
    "mixed_shapes": Case(48, (Output(80, (20, 1), (((12, 4, 4, 20)), (3, 16, 5, 16), (12, 4, 4, 20))),)),
    "task_head": Case(48, (Output(2, (), ((3, 16, 1, 2),) * 2),), (1,) * 19),
    "five_attributes": Case(48, (Output(48, (4,), (_SMALL,) * 5),)),
    "large_rank": Case(48, (Output(48, (136,), (_SMALL,)),)),
    "gates": Case(48, (_GATED,)),
    "dropout": Case(48, (_DROPPED,)),
    "no_terms": Case(48, (Output(40),)),
    "lora_only": Case(48, (Output(72, (8,)),)),
    "kron_only": Case(48, (Output(48, (), (_SMALL,)),)),
    "adapters_alone": Case(48, (Output(48, (8,), (_SMALL, _SMALL), "none"),)),
    "kron_alone": Case(48, (Output(48, (), (_SMALL,), "none"),)),
    "added_to_base": Case(48, (Output(48, (8,), (_SMALL,), "base"),)),
    "transposed_weight": Case(48, (Output(48, (8,), (_SMALL,), "transposed"),)),
    "query_key_value": Case(48, (_DROPPED, Output(24), Output(24, (8, 5), ((12, 4, 4, 6),), gated=(1,), dropout=0.1))),
    "mixed_sources": Case(
        48, (Output(48, (4,), (_SMALL,), "base"), _TWO, Output(16, (3,), (), "none")), (20, 2, 11), packed=True
    ),
    "fp32_factors": Case(48, (_GATED,), fp32_factors=True),
    "all_unknown": Case(48, (_TWO,), ids=(-1,)),
    "all_alike": Case(48, (_TWO,), (6,) * 7, ids=(3,)),
    "frozen_input": Case(48, (_TWO,), frozen=("x", "weight", "bias")),
    "only_tables_train": Case(48, (_TWO,), frozen=("x", "weight", "bias", "a", "b", "c")),
    "only_input_trains": Case(48, (_GATED,), frozen=("weight", "bias", "a", "b", "c", "d")),
    "half_of_each_term_trains": Case(48, (_DROPPED,), frozen=("a", "d")),
    "empty_batch": Case(48, (_GATED,), ()),
    "empty_segments": Case(48, (_GATED,), (0, 0), packed=True),
    "lora_tables": Case(48, (Output(40, (8, 3, 20, 5), gated=(2,), tables=("ab", "a", "b")),)),
    "lora_table_alone": Case(35, (Output(33, (3,), (), "none", tables=("ab",)),), frozen=("x", "a")),
    "lora_table_gated": Case(48, (Output(40, (8,), gated=(0,), tables=("ab",)),)),
    "lora_table_large_rank": Case(48, (Output(48, (136,), (_SMALL,), tables=("ab",)),), frozen=("b",)),
    "narrow_odd_sides": Case(63, (Output(70, (), ((21, 3, 5, 14), (63, 1, 2, 35), (9, 7, 1, 70)), "none"),)),
    "narrow_beside_wide": Case(128, (Output(128, (8,), ((16, 8, 8, 16), (8, 16, 16, 8), (64, 2, 2, 64))),)),
}
CASES |= {
    f"thin_{name}": thin(CASES[name])
    for name in (
        *("packed", "one_token", "long_packed", "query_key_value", "mixed_sources", "fp32_factors", "all_unknown"),
        *("all_alike", "only_tables_train", "only_input_trains", "half_of_each_term_trains", "empty_segments"),
    )
}

_BASE = ("weight", "bias")
WIDE_CASES = {
    "width_384": Case(384, (Output(384, (16, 16), ((24, 16, 16, 24),) * 2, gated=(1,)),) * 2, (37,) * 6),
    "width_768": Case(768, (Output(768, (128,), (_PAPER, _PAPER)),), (300,) * 4, fp32_factors=True, frozen=_BASE),
    "width_768_packed": Case(
        768, (Output(768, (16, 16), (_PAPER,), gated=(1,), dropout=0.1),), (513, 1, 0, 200, 17), packed=True
    ),
    "width_768_decoding": Case(768, (Output(768, (128,), (_PAPER, _PAPER)),), (1,) * 8, frozen=_BASE),
    "width_4096": Case(4096, (Output(1024, (16,), ((128, 32, 32, 32),)),), (130, 130), frozen=_BASE),
    "width_14336_out": Case(256, (Output(14336, (8,), ((16, 16, 64, 224),)),), (3, 3), frozen=_BASE, ids=(1, 0)),
    "width_14336_in": Case(14336, (Output(256, (8,), ((224, 64, 16, 16),)),), (3, 3), frozen=_BASE, ids=(1, 0)),
}
WIDE_CASES |= {
    f"thin_{name}": thin(WIDE_CASES[name]) for name in ("width_768_packed", "width_768_decoding", "width_4096")
}


def _attention(query: Shape, value: Shape, *, bias: bool) -> tuple[Output, ...]:
    """Query, key and value as training adapts them: a coarse LoRA, a gated general one, and two attributes."""
    outputs = [
        Output(m * n, (16, 16), ((p, q, m, n),) * 2, bias=bias, gated=(1,), dropout=0.1)
        for p, q, m, n in (query, value)
    ]
    return outputs[0], Output(outputs[1].d_out, bias=bias), outputs[1]


_BERT = _attention(_PAPER, _PAPER, bias=True)
_LLAMA = _attention((64, 64, 64, 64), (128, 32, 32, 32), bias=False)
# For `m2a check --quick`. Each new combination of widths, terms and gradients costs about ten compilations.
QUICK_CASES: dict[str, Case] = {
    "bert": Case(768, _BERT, (500,) * 6, fp32_factors=True, frozen=_BASE),
    "llama_packed": Case(4096, _LLAMA, (777, 1, 0, 512, 130), packed=True, fp32_factors=True, frozen=_BASE),
    "bert_one_token": Case(768, _BERT, (1,) * 24, fp32_factors=True, frozen=_BASE),
}
QUICK_CASES["thin_llama_packed"] = thin(QUICK_CASES["llama_packed"])
