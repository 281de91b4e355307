"""A graph while it runs: the run, its tasks, and its nodes and routers."""
