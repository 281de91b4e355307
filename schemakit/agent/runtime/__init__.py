"""An agent while it runs: the run, its tasks, its pauses and its model calls."""
