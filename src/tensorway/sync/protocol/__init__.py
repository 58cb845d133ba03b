"""What the two ends say to each other, and the connection that carries it."""
