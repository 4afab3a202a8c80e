"""The variables of the user's loop: finding them, storing them, and adding up their changes."""
