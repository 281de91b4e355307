"""The gate. Every write is validated here, before it is stored."""
