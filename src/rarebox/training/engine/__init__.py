"""The training loop, with its checkpoints, optimiser and distributed helpers."""
