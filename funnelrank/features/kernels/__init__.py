"""The passes over a column that Numba compiles. They release Python's lock, so the stream's threads run at once."""
