"""Running a state on LangGraph: the write gate, subgraphs, keys, and storage."""
