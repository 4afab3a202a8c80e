"""What a trainer does: it builds the user's code, and drives the loop through a run's steps."""
