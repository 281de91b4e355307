"""LangChain's agent middleware, run unchanged inside the loop. Imported only if an agent has any."""
