"""Users' files as Arrow tables."""
