"""Addresses, the token, and the handshake that every connection to a node starts with."""
