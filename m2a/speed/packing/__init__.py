"""Run a backbone's stack of layers on real tokens only, laid out in one row."""

from m2a.speed.packing.part import apply

__all__ = ["apply"]
