"""What makes the torch back end fast on a GPU: Triton kernels, CUDA graphs and sampling on the device."""
