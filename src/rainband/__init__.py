"""Parameter-server training for plain PyTorch models."""
