"""Runs a script that was written for torchrun, as its `torch.distributed` backend."""
