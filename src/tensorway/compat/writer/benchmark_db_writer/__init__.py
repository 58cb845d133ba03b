"""benchmark_db_writer's interface on Tensorway's ledger. It is found at `tensorway.compat.WRITER_PATH`."""
