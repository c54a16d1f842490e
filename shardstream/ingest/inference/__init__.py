"""Inference of each field's column and type from the first records."""
