"""What a shard holds, and the index that says where. Nothing here opens a file or decodes a value."""
