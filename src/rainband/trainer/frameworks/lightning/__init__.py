"""Training a `LightningModule`."""
