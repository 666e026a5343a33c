"""The cache's entries, in SQLite. The format's version is in the file's name. Its one table has these columns:

- `name` is the real path, or the URL with a hash in place of its secrets.
- `record` and `row_norms` are the JSON and the numbers that `encode` in `cache.py` gives.
- `digest` is the SHA-256 of a JSON list of the name, the file's stamp and the length of `record`, followed by those two
  columns. The list has a space after each comma. A local file's stamp is its inode, size, modification time and change
  time in nanoseconds, and a URL's is its size and tag, joined by spaces. Other files that hold its values, and a hash
  of how its quantised weights decode, follow after "; ".

A row whose `name` ends in a zero byte and `seal` says whether the file matched its seal. Its `record` is `true` or
`false`, and its stamp is followed by "; ", the sealed size, a space and the SHA-256 of the sealed hashes.
"""

import hashlib
import json
import logging
import os
import sqlite3
from contextlib import suppress
from typing import Any

from tensorcheck.errors import TensorcheckError
from tensorcheck.paths import absolute

FILE = "measurements-1.sqlite"
TABLE = "CREATE TABLE IF NOT EXISTS files (name BLOB PRIMARY KEY, digest BLOB, record BLOB, row_norms BLOB)"
DAMAGE = sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB
PATIENCE = 30  # seconds, for another job's write

log = logging.getLogger("tensorcheck.cache")


class Database:
    """Stores entries by their labels. Once it is open, no failure of it stops a job."""

    def __init__(self, folder: str) -> None:
        self.path = os.path.join(folder, FILE)
        self.is_readable = self.is_writable = self.may_renew = True
        try:
            os.makedirs(folder, exist_ok=True)
            self.database = self._connect()
        except (OSError, sqlite3.Error) as error:
            problem = "it is not a folder" if isinstance(error, FileExistsError) else getattr(error, "strerror", error)
            raise TensorcheckError(f"cannot use {folder} as a cache: {str(problem).lower()}") from None
        self._prepare()

    def close(self) -> None:
        self.database.close()

    def load(self, label: tuple[str, str]) -> list[bytes] | None:
        """Gives the record and the row norms that were stored under a file's name and stamp."""
        query = "SELECT digest, record, row_norms FROM files WHERE name = ?"
        for digest, *entry in self._run(query, os.fsencode(label[0])) if self.is_readable else ():
            if all(isinstance(part, bytes) for part in entry) and digest == _digest(label, *entry):
                return list(entry)
        return None

    def store(self, label: tuple[str, str], *entry: bytes) -> None:
        if self.is_writable:
            self._run("REPLACE INTO files VALUES (?, ?, ?, ?)", os.fsencode(label[0]), _digest(label, *entry), *entry)

    def _connect(self) -> sqlite3.Connection:
        database = sqlite3.connect(absolute(self.path), PATIENCE, isolation_level=None)
        database.text_factory = bytes
        return database

    def _prepare(self) -> None:
        # A write-ahead log does not work across machines. A crash may damage an entry, which its digest then shows.
        for statement in ("PRAGMA synchronous = OFF", "PRAGMA journal_mode = PERSIST", TABLE):
            self._run(statement)

    def _run(self, statement: str, *values: bytes) -> list[Any]:
        try:
            return self.database.execute(statement, values).fetchall() if self.is_readable else []
        except sqlite3.DataError:  # an entry of over a gigabyte
            pass
        except (sqlite3.Error, UnicodeDecodeError) as error:  # a message may quote damaged text
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
            if code in DAMAGE and self.may_renew:
                self._renew()
            else:
                log.warning("cannot use the cache %s (%s); going on without it", self.path, error)
                self.is_writable, self.is_readable = False, code in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_FULL)
        return []

    def _renew(self) -> None:
        log.warning("the cache %s is damaged, so it starts afresh", self.path)
        self.may_renew = False
        with suppress(OSError, sqlite3.Error):
            self.database.close()  # Windows deletes no file that is open
            with suppress(OSError):
                os.unlink(self.path)
            self.database = self._connect()
        self._prepare()


def _digest(label: tuple[str, str], record: bytes, row_norms: bytes) -> bytes:
    """Hashes an entry with its stamp, so that of a changed file is a miss, just as a damaged one is."""
    digest = hashlib.sha256(json.dumps([*label, len(record)]).encode())
    digest.update(record)
    digest.update(row_norms)
    return digest.digest()
