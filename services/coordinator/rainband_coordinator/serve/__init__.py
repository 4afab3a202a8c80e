"""The gRPC services, and the Prometheus metrics."""
