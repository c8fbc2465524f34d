"""Training and inference on arrays, with no I/O."""
