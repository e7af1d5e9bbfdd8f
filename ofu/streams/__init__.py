"""Sources of unlabeled batches: simulated shifts, and folders of files."""
