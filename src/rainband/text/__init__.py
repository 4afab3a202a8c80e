"""Words and figures for people, safe to print on a terminal."""
