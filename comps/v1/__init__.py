"""Stubs generated from proto/vlmesh/v1 by `make stubs`."""
