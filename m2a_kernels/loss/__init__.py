"""The cross-entropy of a linear head, with its gradients, from one pass over tiles of the logits.

It is internal. A product gives a tile, `fold` turns that into exponentials under a running softmax, and a second
product with the same rows of the weight adds to the states' gradient. The backward pass only scales what this left.
With `create_graph=True` it computes all logits again, in plain PyTorch.
"""

from m2a_kernels.loss.functional import head_loss
from m2a_kernels.loss.head import Head

__all__ = ["Head", "head_loss"]
