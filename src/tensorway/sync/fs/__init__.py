"""Files, folders and mounts, as both ends need them. Nothing here knows of a peer."""
