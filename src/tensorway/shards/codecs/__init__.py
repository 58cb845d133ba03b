"""Between a field's bytes and its value, by its extension."""
