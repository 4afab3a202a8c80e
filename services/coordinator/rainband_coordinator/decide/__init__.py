"""Who works on what, and the state of each run. No sockets, files or clock."""
