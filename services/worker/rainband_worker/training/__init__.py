"""A trainer's main line: from its assignment to the loop that computes batches."""
