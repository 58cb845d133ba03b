"""Runs as others read them: a page, a summary for a pull request, CSV and JSON lines."""
