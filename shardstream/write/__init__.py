"""Writes samples and tables to shards, and commits them as a dataset."""
