"""Where a graph that a task calls is stored, and which of its earlier work a call continues."""
