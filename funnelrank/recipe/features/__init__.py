"""Defines the kinds of feature that a recipe makes. Each module has one kind, as `prepare` and a server compute it.

A class whose name starts with `Live` is a kind's online form. Its times are microseconds since 1970, and its columns
are lists of Python values under their folded names. No module here imports DuckDB.
"""
