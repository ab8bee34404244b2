"""The cross-entropy of a linear head, with its gradients, from one pass over tiles of the logits."""

from m2a_kernels.loss.functional import head_loss
from m2a_kernels.loss.head import Head

__all__ = ["Head", "head_loss"]
