"""The cache: its client, and the service that a node hosts."""
