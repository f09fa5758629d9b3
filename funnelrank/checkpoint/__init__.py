"""Saving and loading tensors, and warm starts."""
