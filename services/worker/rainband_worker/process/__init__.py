"""A trainer as a Python process, which must treat the user's code as a plain script's would."""
