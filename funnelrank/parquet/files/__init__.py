"""Finds the files that a source names, and refuses those that would be read wrongly."""
