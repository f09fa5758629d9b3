"""Saving and loading tensors, from any number of workers to any other, and warm starts."""
