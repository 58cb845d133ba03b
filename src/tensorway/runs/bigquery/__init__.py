"""Sends rows to BigQuery, and brings ids back."""
