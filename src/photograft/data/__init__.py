"""Dataset indexing, labeling and sampling: from the user's files to training batches."""
