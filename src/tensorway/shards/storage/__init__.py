"""Where shards and their indexes lie, and how their bytes are read."""
