"""Tables to ids: one encoder for each kind of sample, and one list of filters."""
