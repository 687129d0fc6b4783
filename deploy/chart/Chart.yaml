apiVersion: v2
name: sandroom
description: Sandroom nodes, each holding many rooms, behind stateless gateways
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
