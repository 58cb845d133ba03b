"""Adapters that let inference engines keep their KV tensors in the cache."""
