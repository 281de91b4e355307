"""The agent runtime: the loop, the tool dispatcher, plugins, teams and planning."""
