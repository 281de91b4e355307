"""A temporary PostgreSQL and PgBouncer on loopback, from the system's binaries, and relays that count and delay."""

import glob
import multiprocessing
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit


def find_binaries():
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    return Path(found).resolve().parent if found else None


def find_pgbouncer():
    return shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def with_port(url, port):
    return url.replace(f":{urlsplit(url).port}/", f":{port}/")


class Server:
    def __init__(self, folder, options):
        self.data, self.options = Path(folder, "data"), options
        self._reused = None
        # PostgreSQL refuses to run as root.
        self.user = "nobody" if os.geteuid() == 0 else None
        if self.user:
            shutil.chown(folder, self.user)
        self.port = free_port()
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


@contextmanager
def pgbouncer(url, **settings):
    """The URL of the same database through a pooler in transaction mode, which changes servers as often as it can."""
    port, user = free_port(), "nobody" if os.geteuid() == 0 else None
    settings |= {"listen_addr": "127.0.0.1", "listen_port": port, "unix_socket_dir": "", "auth_type": "any"}
    settings |= {"pool_mode": "transaction", "server_round_robin": 1, "query_wait_timeout": 20}
    lines = ["[databases]", f"* = host=127.0.0.1 port={urlsplit(url).port} user=postgres", "[pgbouncer]"]
    with tempfile.NamedTemporaryFile("w") as file:
        print(*lines, *(f"{name} = {value}" for name, value in settings.items()), sep="\n", file=file, flush=True)
        os.chmod(file.name, 0o644)
        with subprocess.Popen([find_pgbouncer(), "-q", file.name], user=user, cwd="/") as process:
            try:
                while not _listens(port):
                    assert process.poll() is None, "PgBouncer did not start"
                    time.sleep(0.005)
                yield with_port(url, port)
            finally:
                process.kill()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _relay(listener, port, on_trip):
    """Pass connections on. What a client sends without waiting for a reply belongs to the same round trip."""

    def pump(source, sink, replied, is_client):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError), source:
            while data := source.recv(1 << 20):
                if not is_client:
                    replied.set()
                elif replied.is_set():
                    replied.clear()
                    on_trip(data)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    with suppress(OSError):
        while near := listener.accept()[0]:
            far = socket.create_connection(("127.0.0.1", port))
            (replied := threading.Event()).set()
            for args in ((near, far, replied, True), (far, near, replied, False)):
                threading.Thread(target=pump, args=args, daemon=True).start()


@contextmanager
def counted(url):
    """The URL of the same database through a relay, and a list that gains an item for each round trip."""
    trips = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=_relay, args=(listener, urlsplit(url).port, trips.append), daemon=True).start()
        try:
            yield with_port(url, listener.getsockname()[1]), trips
        finally:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)


@contextmanager
def slow_link(url, seconds=0.001):
    """The URL of the same database through a process that delays each round trip, and a `value` that counts them."""
    fork = multiprocessing.get_context("fork")
    trips = fork.Value("i")

    def delay(_):
        with trips.get_lock():
            trips.value += 1
        time.sleep(seconds)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (relay := fork.Process(target=_relay, args=(listener, urlsplit(url).port, delay), daemon=True)).start()
        try:
            yield with_port(url, listener.getsockname()[1]), trips
        finally:
            relay.kill()
            relay.join()
