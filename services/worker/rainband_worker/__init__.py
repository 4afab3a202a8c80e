"""The worker: an agent, and a trainer process that runs the model file."""
