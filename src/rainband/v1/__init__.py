"""The wire contract, generated from protos/rainband/v1 by `make protos`."""
