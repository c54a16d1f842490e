"""A window of samples to padded or packed arrays."""
