"""The threads, locks and gRPC streams round the shards."""
