"""The `vlmesh` command and the local supervisor."""
