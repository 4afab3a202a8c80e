"""The user's datasets, as numbered batches."""
