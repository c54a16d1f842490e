"""Inspection of a dataset or a run: forecasts, replay, verification and export. No torch."""
