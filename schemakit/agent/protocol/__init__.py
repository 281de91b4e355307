"""What a plugin is, and how an agent finds its hooks."""
