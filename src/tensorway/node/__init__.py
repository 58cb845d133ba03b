"""The process that hosts the cache."""
