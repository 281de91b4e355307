from itertools import count

import pytest
from langchain_core.callbacks import BaseCallbackHandler


@pytest.fixture(params=["no thread", "thread", "traced"])
def run(request, drive):
    """`run(agent, input)` by each route through the loop: one that stores nothing, a stored one and a traced one."""
    threads = count()

    def run(agent, input, *, config=None, **options):
        if request.param == "thread":
            options["thread"] = f"t{next(threads)}"
        elif request.param == "traced":
            config = {**(config or {}), "callbacks": [BaseCallbackHandler()]}
        return drive(agent).run(input, config=config, **options)

    return run
