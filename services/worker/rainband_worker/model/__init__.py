"""What the user's model file defines: the model, data, loss and optimizer."""
