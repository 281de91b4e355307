"""How a thread is kept on LangGraph's savers. docs/storage.md describes the format."""
