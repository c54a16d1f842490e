"""`shardstream report`: one self-contained HTML page about a dataset and its batches."""
