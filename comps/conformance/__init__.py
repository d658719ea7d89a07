"""Checks an implementation of a role against proto/vlmesh/v1, through its sockets alone."""
