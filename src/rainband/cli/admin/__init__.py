"""The commands that make a cluster, and look after its machines and its people."""
