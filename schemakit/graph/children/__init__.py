"""Graphs that run inside a task of another."""
