"""Data with no index: sources that split themselves, and stages that are chained."""
