"""A worker's copy of the model, and the state that goes with it."""
