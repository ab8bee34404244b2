"""Speed up the rest of a training step. Each part changes no result beyond rounding."""
