"""A language model's loss without its logits: they are deferred, and the cross-entropy is taken from the head.

PyTorch's `linear_cross_entropy` is not used: it has no soft cap, and was slower on the CPU.
"""
