"""What --quantization makes of each matrix, in any back end that has int4. Only a layer's own weights decide."""
