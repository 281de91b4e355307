"""The stored form of a value: None, bools, numbers, text, bytes, lists and dicts. It names no declared class.

A `Shape` is built from an annotation, and converts both ways. It runs none of the user's validators.
"""
