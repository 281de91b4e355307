"""A temporary PostgreSQL on loopback, from the system's binaries."""

import glob
import os
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path


def find_binaries():
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    return Path(found).resolve().parent if found else None


class Server:
    def __init__(self, folder, options):
        self.data, self.options = Path(folder, "data"), options
        self._reused = None
        # PostgreSQL refuses to run as root.
        self.user = "nobody" if os.geteuid() == 0 else None
        if self.user:
            shutil.chown(folder, self.user)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self._run("initdb", "--no-sync", "--auth=trust", "--username=postgres", "--encoding=UTF8", "--locale=C")

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k {self.data} -c max_connections=300 {self.options}"
        self._run("pg_ctl", "--wait", "-l", str(self.data / "log"), "-o", options, "start")

    def stop(self):
        self._run("pg_ctl", "--wait", "-m", "immediate", "stop")

    def new_database(self):
        import psycopg

        name, server = f"t{uuid.uuid4().hex}", f"postgresql://postgres@127.0.0.1:{self.port}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"

    def emptied_database(self):
        """One database, cleared of its tables and connections, which is far quicker than making another."""
        import psycopg

        self._reused = self._reused or self.new_database()
        with psycopg.connect(self._reused, autocommit=True) as connection:
            others = "pg_stat_activity WHERE datname = current_database() AND pid != pg_backend_pid()"
            connection.execute(f"SELECT pg_terminate_backend(pid) FROM {others}")
            while connection.execute(f"SELECT 1 FROM {others}").fetchone():
                time.sleep(0.002)
            connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        return self._reused

    def _run(self, program, *args):
        command = [find_binaries() / program, "-D", self.data, *args]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, user=self.user, cwd="/")


@contextmanager
def temporary_server(options="-c fsync=off"):
    with tempfile.TemporaryDirectory() as folder:
        server = Server(folder, options)
        server.start()
        try:
            yield server
        finally:
            server.stop()
