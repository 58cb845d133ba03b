"""The end that reads: it walks the source, and sends what is wanted."""
