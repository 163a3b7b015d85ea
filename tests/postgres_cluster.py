"""A throwaway Postgres cluster on loopback, and the fixtures that give a test a store on any back end."""

import atexit
import contextlib
import functools
import glob
import importlib.util
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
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

    def destroy(self):
        with contextlib.suppress(subprocess.CalledProcessError):
            self.crash()
        shutil.rmtree(self.folder)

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


@functools.cache
def shared_cluster():
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    if found is None or importlib.util.find_spec("psycopg") is None:
        missing = pytest.fail if os.environ.get("PERDURE_REQUIRE_ALL") == "1" else pytest.skip
        missing("needs a Postgres server (Debian's postgresql) and the extra `postgres`")
    cluster = Cluster(Path(found).resolve().parent)
    atexit.register(cluster.destroy)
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
