"""Drop-ins: programs written for other libraries run on Tensorway through these."""

from pathlib import Path

__all__ = ["WRITER_PATH"]

# A folder of its own, so that putting it on sys.path exposes benchmark_db_writer and nothing else.
WRITER_PATH = str(Path(__file__).parent / "writer")
