"""Where threads live: memory, SQLite, PostgreSQL or any LangGraph saver."""
