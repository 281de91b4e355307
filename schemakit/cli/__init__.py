"""The `schemakit` command."""
