"""Attention of a few queries to a cache of keys and values."""
