"""A module for each tool whose output can be imported."""
