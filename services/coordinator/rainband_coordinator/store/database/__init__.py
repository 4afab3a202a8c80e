"""What the coordinator keeps in SQLite."""
