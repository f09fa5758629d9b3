"""Searches a job's settings. Alone imports Optuna."""
