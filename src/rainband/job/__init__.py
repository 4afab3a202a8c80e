"""What a run is made of, as plain values: its code, its tensors' shapes, and its batches."""
