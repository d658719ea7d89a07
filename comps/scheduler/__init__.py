"""Batching, KV blocks, the plan and the list of members."""
