"""`run.files`, which go back to the coordinator."""
