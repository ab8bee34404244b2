"""Each model's best trial on dev rows, which `rivals` runs once and scores on test rows. M2A's comes last."""

FINALS: dict[str, dict[str, str]] = {}
