# InternVL2-40B as two stages of two ranks each, with a fifth GPU of 24 GiB for the encoder. A stage's two GPUs are in
# one node. `vlmesh plan OpenGVLab/InternVL2-40B --tensor-parallel-size 2 --memory 24,24,24,24,24` shows the split.
model: OpenGVLab/InternVL2-40B
encoder:
  gpu: true
  resources: {requests: {cpu: "2", memory: 8Gi}, limits: {memory: 32Gi}}
  tolerations: &gpu-nodes [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
stage:
  pipelineParallelSize: 2
  tensorParallelSize: 2
  gpu: true
  shmSize: 4Gi
  resources: {requests: {cpu: "4", memory: 24Gi}, limits: {memory: 48Gi}}
  tolerations: *gpu-nodes
modelCache:  # /var/cache/vlmesh must exist on every node, owned by user 1000
  kind: node
