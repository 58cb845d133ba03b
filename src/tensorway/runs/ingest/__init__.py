"""Turns what callers pass, and what tools write, into rows. Nothing here stores them."""
