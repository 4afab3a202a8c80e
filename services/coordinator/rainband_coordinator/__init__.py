"""The coordinator: decides who works on what, and stores runs, metrics and checkpoints."""
