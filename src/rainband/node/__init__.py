"""What the service processes share: flags, logging, health, and the link to the coordinator."""
