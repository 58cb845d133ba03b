"""The SQL database, and the files that hold writes while it is down."""
