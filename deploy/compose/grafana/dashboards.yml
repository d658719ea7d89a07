apiVersion: 1
providers:
  - { name: vlmesh, type: file, options: { path: /dashboards } }
