"""From tensors to results: one planner cuts them into tiles, and one reader runs those on threads or a cluster."""
