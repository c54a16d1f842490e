"""`prepare_model`, with one module for each way in which a model must fit its data."""
