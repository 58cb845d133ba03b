"""The process that hosts the cache and sync."""
