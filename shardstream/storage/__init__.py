"""Reading and publishing the files of a dataset, on any fsspec file system."""
