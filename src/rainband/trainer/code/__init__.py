"""The user's code: loading it, and the recipe, loss and metrics that it gives."""
