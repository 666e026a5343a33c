"""From the paths that a user names to checkpoints, with their tensors. Nothing here reads a value."""
