"""Migrates an index from format 1, which stored each file's float32 vectors in its SQLite row."""

import contextlib
import os
import sqlite3
from typing import TYPE_CHECKING

import numpy as np

from tcgl_jax.index.video_rows import FileVersion

if TYPE_CHECKING:
    from tcgl_jax.index.database import IndexDatabase


def migrate_format_1(database: "IndexDatabase", connection: sqlite3.Connection) -> None:
    """Moves the vectors of the `files` table to record files, drops the table and commits.

    Args:
        database: An index of format 1.
        connection: The database's connection, which must hold the write lock.
    """
    database.update_metadata()
    for path, state, digest, time_bytes, vector_bytes in connection.execute("SELECT * FROM files ORDER BY path"):
        times = np.frombuffer(time_bytes, "<f8").reshape(-1, 2)
        values = np.frombuffer(vector_bytes, "<f4")
        embeddings = values.reshape(len(times), len(values) // max(1, len(times)))
        version = FileVersion(state, digest, decoder_version=1)
        database.add_video(os.fsdecode(path), version, times, embeddings[:, None])
    connection.execute("DROP TABLE files")
    database.commit()
    with contextlib.suppress(sqlite3.OperationalError):  # VACUUM only frees disk space, so it may fail.
        connection.execute("VACUUM")
