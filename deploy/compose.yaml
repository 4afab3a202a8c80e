# A cluster in containers on one machine. docs/deploy.md has the steps.
name: rainband

x-build: &build
  context: ..
  dockerfile: deploy/Dockerfile
  args:
    BASE: ${BASE:-python:3.12-slim}
    OFFLINE: ${OFFLINE:-0}
    PACKAGES: ${PACKAGES:-}
    STORE_PACKAGES: ${STORE_PACKAGES:-}

x-service: &service
  init: true
  read_only: true
  tmpfs: ["/tmp:exec"]  # compiled kernels are loaded from there
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 1m
  secrets: [node-token]
  environment: &environment
    RAINBAND_COORDINATOR: coordinator:7470
    RAINBAND_TOKEN_FILE: /run/secrets/node-token
    RAINBAND_INSECURE: "1"  # the project's network does not leave this machine

services:
  coordinator:
    <<: *service
    image: rainband-coordinator
    build: {<<: *build, target: coordinator}
    secrets: [token]
    environment: {<<: *environment, RAINBAND_TOKEN_FILE: /run/secrets/token}
    volumes: ["state:/var/lib/rainband"]
    ports: ["127.0.0.1:7470:7470", "127.0.0.1:7480:7480"]

  server:
    <<: *service
    image: rainband-ps
    build: {<<: *build, target: ps}
    deploy: {replicas: 2}
    depends_on: [coordinator]  # so that it stops first, and can hand over a checkpoint

  worker:
    <<: *service
    image: rainband-worker
    build: {<<: *build, target: worker}
    deploy: {replicas: 2}
    depends_on: [coordinator]
    entrypoint: [several-workers]
    environment: {<<: *environment, GROUP_SIZE: "${GROUP_SIZE:-1}"}
    shm_size: ${SHM_SIZE:-8gb}  # a limit, for NCCL and for PyTorch's own use, as in a DataLoader
    volumes: ["${DATA:-../examples}:/data:ro"]

volumes:
  state:

secrets:
  token:
    file: ${TOKEN_FILE:-secrets/token}
  node-token:
    file: ${NODE_TOKEN_FILE:-secrets/node-token}
