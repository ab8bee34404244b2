"""A language model's loss without its logits: they are deferred, and the cross-entropy is taken from the head."""
