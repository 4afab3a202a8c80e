"""Who takes part in a run, who is late, and whose results can be believed."""
