# Laid over compose.yaml: TLS, ports that other machines can reach, and invitations.
# ADVERTISE is the name or address that they know this machine by. docs/deploy.md has the steps.
x-caller: &caller
  RAINBAND_INSECURE: "0"
  RAINBAND_TLS_CA: /run/secrets/ca.pem

x-listener: &listener
  <<: *caller
  RAINBAND_TLS_CERT: /run/secrets/node.pem
  RAINBAND_TLS_KEY: /run/secrets/node.key

services:
  coordinator:
    environment:
      <<: *listener
      RAINBAND_TLS_CA_KEY: /run/secrets/ca.key
    secrets: [ca.pem, ca.key, node.pem, node.key]
    ports: !override ["7470:7470", "7480:7480"]

  server:
    environment:
      <<: *listener
      RAINBAND_ADVERTISE: ${ADVERTISE:?set it to the name or address of this machine}
    secrets: [ca.pem, node.pem, node.key]
    # Joined machines must reach every server, and only one can have the port.
    deploy: {replicas: 1}
    ports: ["7471:7471"]

  worker:
    environment: *caller
    secrets: [ca.pem]

secrets:
  token: {file: "${TOKEN_FILE:-${CERTS:-secrets}/token}"}
  node-token: {file: "${NODE_TOKEN_FILE:-${CERTS:-secrets}/node-token}"}
  ca.pem: {file: "${CERTS:-secrets}/ca.pem"}
  ca.key: {file: "${CERTS:-secrets}/ca.key"}
  node.pem: {file: "${CERTS:-secrets}/node.pem"}
  node.key: {file: "${CERTS:-secrets}/node.key"}
