"""Fitting an encoding, and turning logged rows and labels into a batch. No torch."""
