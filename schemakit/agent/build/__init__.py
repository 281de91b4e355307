"""Putting an agent together: its schema, its tools, and what it inherits."""
