# Laid over compose.yaml: each worker's container also holds a parameter server.
# Compose cannot pair the replicas of two services, so the two share one container.
services:
  server:
    deploy: {replicas: 0}

  worker:
    entrypoint: [worker-with-server]
    stop_grace_period: 2m
    healthcheck:
      test: python -m rainband.probe && RAINBAND_HEALTH=:7473 python -m rainband.probe
      timeout: 20s
