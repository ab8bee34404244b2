"""Generated reviews for the demo: the same words earn fewer stars from a strict rater than from a lenient one."""

import random

import pandas as pd

_SUBJECTS = ("the film", "the acting", "the story", "the script", "the music", "the ending", "the cast", "the pacing")
_VERDICTS = (
    ("awful", "dreadful", "a disaster", "unbearable"),
    ("dull", "weak", "a letdown", "clumsy"),
    ("okay", "average", "passable", "so-so"),
    ("good", "enjoyable", "solid", "well done"),
    ("superb", "brilliant", "a triumph", "wonderful"),
)
_FORMS = ("{} was {}.", "I thought {} was {}.", "Honestly, {} is {}.", "For me, {} was {}.")
_TEMPERS = {"strict": -1, "fair": 0, "lenient": 1}
_SLIP_RATE = 0.1


def generate_reviews(rows: int, *, raters: int, seed: int) -> pd.DataFrame:
    """Return the columns rater, stars and text. One rating in ten is off by a star."""
    rng = random.Random(seed)
    records = []
    for _ in range(rows):
        rater, quality = rng.randrange(raters), rng.randrange(len(_VERDICTS))
        temper = list(_TEMPERS)[rater % len(_TEMPERS)]
        slip = rng.choice((-1, 1)) if rng.random() < _SLIP_RATE else 0
        text = rng.choice(_FORMS).format(rng.choice(_SUBJECTS), rng.choice(_VERDICTS[quality]))
        stars = min(5, max(1, quality + 1 + _TEMPERS[temper] + slip))
        records.append((f"{temper}-{rater}", str(stars), text[0].upper() + text[1:]))
    return pd.DataFrame(records, columns=["rater", "stars", "text"], dtype=object)
