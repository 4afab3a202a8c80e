"""Several processes of one machine as one worker, which sum their gradients among them first."""
