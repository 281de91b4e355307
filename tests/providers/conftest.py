import pytest

from tests.providers.mock import MockProvider


@pytest.fixture
def provider():
    with MockProvider() as running:
        yield running


@pytest.fixture(params=["openai", "anthropic"])
def client(request, provider):
    """Makes a real chat model that talks to the mock."""
    return getattr(provider, request.param)


@pytest.fixture(params=["whole", "streamed"])
def run(request):
    """`run(agent, input, ...)` gives the result, from `run` or as the last item of `stream`."""

    def go(agent, *args, **kwargs):
        return agent.run(*args, **kwargs) if request.param == "whole" else list(agent.stream(*args, **kwargs))[-1]

    return go


@pytest.fixture
def server():
    from tests.providers.playback import Playback

    with Playback() as running:
        yield running


@pytest.fixture
def wiped():
    return []


@pytest.fixture
def wipe(wiped):
    def wipe(path: str = "/") -> str:
        wiped.append(path)
        return "wiped"

    return wipe
