"""Fast layers in plain torch, for where Transformer Engine's are absent."""
