# Laid over compose.yaml: the workers' container has GROUP_SIZE of the machine's GPUs.
# There is one such container, since Compose would give every replica the same GPUs.
services:
  worker:
    image: rainband-worker:cuda
    build: {args: {VARIANT: cuda}}
    deploy:
      replicas: 1
      resources:
        reservations:
          devices: [{driver: nvidia, count: "${GROUP_SIZE:-1}", capabilities: [gpu]}]
