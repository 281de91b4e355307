"""A database of threads, as it can be listed, compacted and expired without the code that wrote it."""
