"""Compares our decoder with a reference, one layer at a time."""
