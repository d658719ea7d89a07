apiVersion: v2
name: vlmesh
description: A vision-language model, cut into pipeline stages and served by a mesh of small services
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
