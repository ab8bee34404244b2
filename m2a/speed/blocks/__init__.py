"""Fuse the norms, rotations and activations of a model's blocks, and save less of them for the backward pass."""

from m2a.speed.blocks.part import apply

__all__ = ["apply"]
