"""Reaching a Postgres server: its URL, its connections, and its errors, none of which shows a password."""

import contextlib
import math
import re
from typing import Any
from urllib.parse import unquote

import psycopg
import psycopg.conninfo

from perdure.graph.errors import StoreError, StoreUnavailable, UsageError

Connection = psycopg.Connection[tuple[Any, ...]]

LEASE_SECONDS = 15.0
LOCK_SECONDS = 2.0
# A client that stops in the middle of a transaction holds its locks for no longer than this.
IDLE_SECONDS = 10.0

# A server that has vanished is otherwise noticed only after hours.
_DEFAULTS = {
    "application_name": "perdure",
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "5",
    "tcp_user_timeout": "15000",
}
_OUR_OPTION = re.compile(r"(?<=[?&])(schema|lease_seconds)=([^&]*)&?")
# libpq gives no code for a failed connection. These are the refusals that waiting does not cure.
_FOR_GOOD = re.compile("authentication failed|no password supplied|does not exist|pg_hba|invalid .* value")


class Server:
    def __init__(self, url: str) -> None:
        ours = {name: unquote(value) for name, value in _OUR_OPTION.findall(url)}
        given = _parse(_OUR_OPTION.sub("", url).rstrip("?&"))
        self._options: dict[str, Any] = {**_DEFAULTS, **given}
        self.schema = ours.get("schema", "perdure")
        if not re.fullmatch(r"[a-z_][a-z0-9_]{0,62}", self.schema):
            raise UsageError("the schema in a store's URL takes lower-case letters, digits and _")
        try:
            self.lease_seconds = float(ours.get("lease_seconds", LEASE_SECONDS))
        except ValueError:
            self.lease_seconds = math.nan
        if not 0.5 <= self.lease_seconds <= 86_400:
            raise UsageError("lease_seconds in a store's URL must be a number from 0.5 to 86400")
        schema = "" if self.schema == "perdure" else f"?schema={self.schema}"
        port = f":{given['port']}" if given.get("port") else ""
        self.name = (
            f"the store 'postgresql://{given.get('host', '')}{port}/{given.get('dbname', '')}{schema}'"
        )

    def connect(self) -> Connection:
        connection = psycopg.Connection.connect(
            autocommit=True, cursor_factory=psycopg.RawCursor, **{**self._options, "client_encoding": "UTF8"}
        )
        try:
            connection.execute(
                f"""SET search_path = "{self.schema}"; SET lock_timeout = {LOCK_SECONDS * 1000:.0f};
                SET idle_in_transaction_session_timeout = {IDLE_SECONDS * 1000:.0f}; SET jit = off;
                SET default_transaction_isolation = 'read committed'; SET extra_float_digits = 1;
                SELECT set_config('synchronous_commit', 'on', false)
                WHERE current_setting('synchronous_commit') = 'off'"""
            )
        except BaseException:
            connection.close()
            raise
        return connection

    def explain(self, error: psycopg.Error) -> StoreError:
        # Only the primary message: the detail of an error can quote a row.
        cause = " ".join((error.diag.message_primary or str(error)).split())
        code = error.sqlstate or ""
        # 25: a standby that is read-only until it is promoted, or a transaction that stood idle.
        passing = isinstance(error, psycopg.OperationalError) or code.startswith("25")
        if passing and not code.startswith("54") and (code or not _FOR_GOOD.search(cause)):
            return StoreUnavailable(f"{self.name}: {cause}")
        return StoreError(f"{self.name} cannot be used: {cause}")


def _parse(url: str) -> dict[str, Any]:
    # libpq's own message would quote the URL.
    with contextlib.suppress(psycopg.Error, ValueError):
        given: dict[str, Any] = psycopg.conninfo.conninfo_to_dict(url)
        # After a stray @ or / in a password, part of it would be shown as the host, port or database.
        stray = "@" in given.get("host", "") + given.get("dbname", "")
        if not stray and re.fullmatch(r"[\d,]*", given.get("port", "")):
            return given
    raise UsageError(
        "the store's URL cannot be read; its form is postgresql://user:password@host:port/database, "
        "with any @ / ? or % in a password written as %40 %2F %3F or %25; its options are those of libpq, "
        "schema and lease_seconds"
    )
