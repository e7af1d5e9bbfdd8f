"""Sources of unlabeled batches: simulated shifts, folders, tables, watched folders and videos."""
