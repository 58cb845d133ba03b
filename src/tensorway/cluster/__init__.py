"""Who the members of a cluster are, and which of them owns a key."""
