"""Each mode's worker half: what to do with a batch's gradient, and what to push and pull."""
