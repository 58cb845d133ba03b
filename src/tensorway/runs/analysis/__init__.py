"""Tells whether runs got worse. Nothing here reads or writes."""
