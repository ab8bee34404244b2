"""Benchmarks: the cases, the rivals, and timing in turns."""
