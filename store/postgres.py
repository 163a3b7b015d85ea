"""The Postgres back end."""

from perdure.store.sqlite import FileBackend as PostgresBackend

__all__ = ["PostgresBackend"]
