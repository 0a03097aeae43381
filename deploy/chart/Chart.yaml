apiVersion: v2
name: aliquot
description: GPU sharing where every share holds
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.31.0-0"
keywords: [gpu, nvidia, device-plugin]
