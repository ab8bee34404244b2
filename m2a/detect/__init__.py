"""Which columns deserve adapters: what `m2a detect` does."""
