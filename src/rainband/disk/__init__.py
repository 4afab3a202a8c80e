"""This machine's own files: writing them safely, locking them, and where they are kept."""
