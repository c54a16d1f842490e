"""Training speed in real tokens a second, with and without shardstream."""
