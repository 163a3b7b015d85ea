"""The threads beside a Postgres connection. They do not need the event loop, which a body may be blocking."""

import contextlib
import threading
import time
from collections.abc import Callable

import psycopg

from perdure.store.postgres_server import Connection, Server

RENEWALS_PER_LEASE = 5
# The rest of the lease is the time in which bodies can stop before anyone else may take their runs.
TRUSTED_SHARE = 0.75
# Hints that come faster than this are heard as one.
HINT_SECONDS = 0.01

EXPIRY = "clock_timestamp() + make_interval(secs => $2)"


class Lease:
    """One owner's lease. The server's clock ends it; here, only lengths of time are measured."""

    def __init__(self, server: Server, owner: str, asked_at: float, on_lost: Callable[[], object]) -> None:
        self.owner, self._server, self._on_lost = owner, server, on_lost
        self._trusted_until = asked_at + TRUSTED_SHARE * server.lease_seconds
        self._lost = False
        self._ended = threading.Event()
        # Two threads, since a renewal can hang for as long as the network does.
        for name, target in (("renew", self._renew), ("watch", self._watch)):
            threading.Thread(target=target, name=f"perdure-lease-{name}", daemon=True).start()

    @property
    def lost(self) -> bool:
        """Once true, always true: a renewal that comes late does not bring the lease back."""
        if time.monotonic() >= self._trusted_until:
            self._lost = True
        return self._lost

    def end(self) -> None:
        self._ended.set()

    def _renew(self) -> None:
        seconds, connection = self._server.lease_seconds, None
        sql = f"UPDATE leases SET expires_at = {EXPIRY} WHERE owner = $1 AND expires_at > clock_timestamp()"
        pause = seconds / RENEWALS_PER_LEASE
        while not self._ended.wait(pause) and not self.lost:
            try:
                if connection is None or connection.closed:
                    connection = self._server.connect()
                asked_at = time.monotonic()
                if not connection.execute(sql, [self.owner, seconds]).rowcount:
                    self._lost = True  # the server's clock jumped, or ours stood still
                elif not self.lost:
                    self._trusted_until = asked_at + TRUSTED_SHARE * seconds
                pause = seconds / RENEWALS_PER_LEASE
            except psycopg.Error:
                pause = min(seconds / 20, 0.25)
        if connection is not None:
            connection.close()

    def _watch(self) -> None:
        step = self._server.lease_seconds / 20
        while not self._ended.wait(min(step, self._trusted_until - time.monotonic())):
            if self.lost:
                self._on_lost()
                return


class Listener:
    """Hears that other connections have committed. What it misses, polling finds."""

    def __init__(self, server: Server, on_hint: Callable[[int | None], object]) -> None:
        self._server, self._on_hint = server, on_hint
        self._closed = threading.Event()
        threading.Thread(target=self._run, name="perdure-listener", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        while not self._closed.is_set():
            with contextlib.suppress(psycopg.Error), self._server.connect() as connection:
                self._listen(connection)
            self._closed.wait(0.25)

    def _listen(self, connection: Connection) -> None:
        connection.execute(f'LISTEN "{self._server.schema}"')
        self._on_hint(None)
        while not self._closed.is_set():
            senders = {notice.pid for notice in connection.notifies(timeout=0.25, stop_after=1)}
            for sender in senders:
                self._on_hint(sender)
            if senders:
                self._closed.wait(HINT_SECONDS)
