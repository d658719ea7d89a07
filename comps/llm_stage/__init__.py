"""A range of decoder layers, as a service."""
