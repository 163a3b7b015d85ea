"""A throwaway Postgres cluster on loopback, and the fixtures that give a test a store on any back end."""

import atexit
import contextlib
import functools
import glob
import importlib.util
import os
import secrets
import select
import shutil
import socket
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest

from perdure.store.sqlite import Memory


class Cluster:
    def __init__(self, programs):
        self.programs, self.password = programs, secrets.token_hex(12)
        self.folder = Path(tempfile.mkdtemp(prefix="perdure-postgres-"))
        self.user = "postgres" if os.geteuid() == 0 else None  # the server refuses to run as root
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        (self.folder / "password").write_text(self.password)
        for path in (self.folder, self.folder / "password") if self.user else ():
            shutil.chown(path, self.user)
        options = "-U perdure -A scram-sha-256 --pwfile password -E UTF8 --locale C --no-sync"
        self._run("initdb", *options.split())
        with (self.folder / "data" / "postgresql.conf").open("a") as settings:
            settings.write(
                f"listen_addresses = '127.0.0.1'\nport = {self.port}\nunix_socket_directories = ''\n"
            )
        self.url = f"postgresql://perdure:{self.password}@127.0.0.1:{self.port}/postgres"

    def _run(self, program, *arguments):
        command = [self.programs / program, "-D", "data", *arguments]
        subprocess.run(command, cwd=self.folder, user=self.user, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        self._run("pg_ctl", "start", "--wait", "--log", "log")

    def crash(self):
        self._run("pg_ctl", "stop", "--wait", "--mode", "immediate")

    def destroy_at_exit(self):
        """By another process, which sees its input close however this one ends."""
        script = 'read line; "$0" stop --silent --mode immediate -D "$1/data"; rm -rf "$1"'
        command = ["sh", "-c", script, self.programs / "pg_ctl", self.folder]
        janitor = subprocess.Popen(
            command, stdin=subprocess.PIPE, cwd="/", user=self.user, start_new_session=True
        )
        atexit.register(janitor.communicate, b"\n")

    def store(self, **options):
        """The URL of a store that nobody has used."""
        options = {"schema": f"test_{secrets.token_hex(6)}", **options}
        return f"{self.url}?{'&'.join(f'{name}={value}' for name, value in options.items())}"

    def sql(self, statement):
        import psycopg

        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def drop_connections(self):
        self.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'perdure'")

    @property
    def log(self):
        return (self.folder / "log").read_text()


class Proxy:
    """Stands between a client and the cluster. It can hold all traffic, or lose a reply."""

    def __init__(self, port):
        self._target, self._server = port, socket.create_server(("127.0.0.1", 0))
        self.flowing = threading.Event()
        self.flowing.set()
        self.lose_reply_to, self.lost_replies = None, 0
        threading.Thread(target=self._accept, daemon=True).start()

    def reroute(self, url):
        return url.replace(f":{self._target}/", f":{self._server.getsockname()[1]}/")

    def close(self):
        self.flowing.set()
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self._server.accept()[0]], daemon=True).start()

    def _serve(self, client):
        with (
            contextlib.suppress(OSError),
            client,
            socket.create_connection(("127.0.0.1", self._target)) as server,
        ):
            doomed = False
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := (source := select.select([client, server], [], [])[0][0]).recv(1 << 16):
                self.flowing.wait()
                if source is server and doomed:
                    self.lost_replies += 1
                    return
                if source is client and self.lose_reply_to and self.lose_reply_to in data:
                    doomed, self.lose_reply_to = True, None
                (server if source is client else client).sendall(data)


@functools.cache
def shared_cluster():
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    if found is None or importlib.util.find_spec("psycopg") is None:
        missing = pytest.fail if os.environ.get("PERDURE_REQUIRE_ALL") == "1" else pytest.skip
        missing("needs a Postgres server (Debian's postgresql) and the extra `postgres`")
    cluster = Cluster(Path(found).resolve().parent)
    cluster.destroy_at_exit()
    cluster.start()
    return cluster


@pytest.fixture
def cluster():
    return shared_cluster()


@pytest.fixture(params=["sqlite", "memory", "postgres"])
def location(request, tmp_path):
    if request.param == "postgres":
        return shared_cluster().store()
    return Memory() if request.param == "memory" else tmp_path / "runs.db"
