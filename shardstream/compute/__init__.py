"""Runs a function on every sample, on all ranks, and stores or returns its results."""
