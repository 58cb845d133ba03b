"""The caches that cache_beside_peers.py compares. Each module starts one, tuned, and adapts its client."""
