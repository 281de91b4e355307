"""The `schemakit` command."""

from schemakit.cli.app import main

__all__ = ["main"]
