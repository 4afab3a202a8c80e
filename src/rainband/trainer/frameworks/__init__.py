"""Other frameworks' ways to describe a training."""
