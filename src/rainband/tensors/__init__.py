"""How tensors lie in memory and in files, and how they travel.

This file imports nothing, since the coordinator uses `layout`, `tensorfile` and `wire` and must
not import torch.
"""
