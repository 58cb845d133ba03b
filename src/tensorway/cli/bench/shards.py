def shards() -> None:
    """Time packing and loading."""
