"""Chat formats and token ids."""
