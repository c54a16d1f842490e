"""The datasets that users read: opening a source, and loading the windows of its plan."""
