import functools

import pytest


@pytest.fixture(scope="module")
def split(checkpoints):
    from wire import Wire

    return functools.partial(Wire, checkpoints.get())


@pytest.fixture(scope="module")
def undivided(checkpoints):
    from tiny import alone, engine_for

    engine = engine_for(checkpoints.get())
    return lambda each: alone(engine, [each])[0]
