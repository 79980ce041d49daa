"""The input pipeline from a feature table to batches: splits, the epoch plan, readers, collation and loaders."""
