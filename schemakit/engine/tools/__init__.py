"""Tools: what each is called, what it takes, and what the runtime gives it."""
