"""The drivers, which supply a trainer's loop with batches and pass its gradients on."""
