"""The model of a real size, "2B", and the comparison that runs on it."""
