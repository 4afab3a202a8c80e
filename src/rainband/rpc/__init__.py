"""gRPC for every process: addresses, channels, certificates, and messages as plain records."""
