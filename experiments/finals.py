"""The trials that `rivals` runs once and scores on test rows. docs/accuracy.md says how each was chosen.

M2A's comes last.
"""

_SHARED = "batch_size=32,coarse_scale=2,coarse_targets=all-linear,group_by_length=false,lr=4e-3"
_LANGUAGE_MODELS = {
    "No ids": f"{_SHARED},ids=false",
    "A learned token": f"{_SHARED},ids=false,token_lr=3e-2,second_token=true",
    "A LoRA of rank 4": f"{_SHARED},fine_kind=lora,fine_rank=4,table_lr=1e-3,fine_targets=all-linear",
    "M2A, `--task lm`": f"{_SHARED},fine_targets=all-linear,hide_rate=0.1",
}
_VOTES = (
    "group_by_length=false,fine_targets=query-value+task-head,hide_rate=0.02,batch_size=128,epochs=5,lr=3e-4,"
    "table_lr=3e-3,bias_lr=7e-2,shrinkage=25,logit_factors=16"
)

FINALS: dict[str, dict[str, str]] = {
    "commits": _LANGUAGE_MODELS,
    "sotu": _LANGUAGE_MODELS,
    "votes": {
        "A bias for each id, no text": "factors=0,bias_penalty=1",
        "Biases and factors, no text": "factors=32,bias_penalty=1.5,factor_penalty=3",
        "M2A, `--preset votes`": _VOTES,
    },
    "new-statements": {
        "A bias for each voter, no text": "factors=0,without_attribute=statement,bias_penalty=0.25",
        "The same bias, and the text": "group_by_length=false,fine=false,hide_rate=0,without_attribute=statement",
        "M2A, `--preset votes`": _VOTES,
    },
}
