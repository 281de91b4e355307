"""How a thread is kept on LangGraph's savers. docs/format.md describes the format."""
