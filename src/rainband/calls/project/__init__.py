"""Which of a project's files travel with a run."""
