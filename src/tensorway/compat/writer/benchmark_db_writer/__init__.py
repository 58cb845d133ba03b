"""benchmark_db_writer's interface on Tensorway's ledger. Put `tensorway.compat.WRITER_PATH` on sys.path to import it."""
