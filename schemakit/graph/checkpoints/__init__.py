"""Between the checkpoints that LangGraph works with and those that are stored."""
