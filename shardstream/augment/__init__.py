"""Random changes to samples, which are drawn again in each epoch, before bucketing."""
