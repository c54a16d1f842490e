"""The command line. Heavy imports are lazy, so that `--help` and `--version` start quickly."""
