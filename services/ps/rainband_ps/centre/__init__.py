"""The servers' copy of the model, and the rules by which pushes change it."""
