import asyncio
import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


class Driver:
    """Calls a method, or its async twin: `drive(agent).run("hi")` is `agent.run` or `await agent.arun`."""

    def __init__(self, target, is_async):
        self._target, self._is_async = target, is_async

    def __getattr__(self, name):
        async def run_twin(*args, **kwargs):
            result = getattr(self._target, "a" + name)(*args, **kwargs)
            return [item async for item in result] if hasattr(result, "__aiter__") else await result

        def call(*args, **kwargs):
            if self._is_async:
                return asyncio.run(run_twin(*args, **kwargs))
            result = getattr(self._target, name)(*args, **kwargs)
            return list(result) if hasattr(result, "__next__") else result

        return call


@pytest.fixture(params=["sync", "async"])
def drive(request):
    return lambda target: Driver(target, request.param == "async")


@pytest.fixture(scope="session")
def postgres_server():
    from tests.postgres import find_binaries, temporary_server

    if find_binaries() is None:
        if os.environ.get("SCHEMAKIT_REQUIRE_POSTGRES"):
            pytest.fail("PostgreSQL is required, and its binaries were not found")
        pytest.skip("PostgreSQL is not installed, so its tests are skipped")
    with temporary_server() as server:
        yield server


@pytest.fixture
def postgres_url(postgres_server):
    return postgres_server.emptied_database()


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    """A `checkpointer=` that another process can open too."""
    return str(tmp_path / "threads.db") if request.param == "sqlite" else request.getfixturevalue("postgres_url")


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def checkpointer(request, tmp_path):
    """A `checkpointer=` that two agents or graphs in this process can share."""
    from langgraph.checkpoint.memory import InMemorySaver

    if request.param == "memory":
        return InMemorySaver()
    return str(tmp_path / "threads.db") if request.param == "sqlite" else request.getfixturevalue("postgres_url")
