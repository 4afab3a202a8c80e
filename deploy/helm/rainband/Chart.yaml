apiVersion: v2
name: rainband
description: Parameter-server training for plain PyTorch models.
type: application
version: 0.3.0
appVersion: "0.3.0"
kubeVersion: ">=1.27.0-0"  # for gRPC probes
