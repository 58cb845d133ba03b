"""The cache inside a node: its memory file, its disk tier, and the service that answers clients."""
