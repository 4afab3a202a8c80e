"""Where the tensors of pushes land, and how they are averaged."""
