"""What `train` does round a run: starting or resuming it, Ctrl-C, and showing progress."""
