version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
breaking:
  use:
    - FILE
  # These are between the services, which are all of one release.
  ignore:
    - protos/rainband/v1/node.proto
    - protos/rainband/v1/shard.proto
