"""Training with a `transformers.Trainer`."""
