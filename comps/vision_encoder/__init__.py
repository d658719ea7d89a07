"""Image decoding, vision towers and the embedding cache."""
