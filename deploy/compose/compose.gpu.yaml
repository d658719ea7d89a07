# docker compose -f compose.yaml -f compose.gpu.yaml up
# Each stage and standby claims GPUs of its own. The encoder shares the first, or has ENCODER_GPU to itself.

x-cuda-build: &cuda-build
  args:
    BASE_IMAGE: ${BASE_IMAGE:-python:3.12-slim-bookworm}
    TORCH: cuda

x-gpus: &gpus
  resources:
    reservations:
      devices:
        - { driver: nvidia, count: all, capabilities: [gpu] }

x-stage: &stage
  image: ${REGISTRY:-localhost}/vlmesh-llm-stage-cuda:${TAG:-latest}
  environment:
    VLMESH_DEVICE: cuda
    # The rest is the encoder's.
    VLMESH_GPU_MEMORY_UTILIZATION: ${VLMESH_GPU_MEMORY_UTILIZATION:-0.75}
    GPU_CLAIMS: /claims
    ENCODER_GPU:
  volumes: [gpu-claims:/claims]
  ulimits: { memlock: -1 }
  deploy: *gpus

services:
  vision-encoder:
    image: ${REGISTRY:-localhost}/vlmesh-vision-encoder-cuda:${TAG:-latest}
    build: *cuda-build
    environment:
      VLMESH_DEVICE: cuda
      VLMESH_GPUS: ${ENCODER_GPU:-0}
    deploy: *gpus

  llm-stage:
    <<: *stage
    build: *cuda-build

  standby: *stage

volumes:
  gpu-claims:
    driver_opts: { type: tmpfs, device: tmpfs, o: "size=1m,mode=1777" }
