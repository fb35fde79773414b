"""The real engine in the test's own process."""

import copy
import random

from fairlane.engine.interface import EngineSettings
from fairlane.engine.models import loader

from .builders import request


def engine_for(model, **settings):
    defaults = {"kv_cache_memory_bytes": 2**23}
    return loader.build_engine(copy.deepcopy(model), EngineSettings("", **defaults | settings))


def mixed_requests(count=7, **sampling):
    rng = random.Random(1)
    lengths = [1, 16, 17, 75, 33, 5, 48]
    return [
        request(
            n, rng.choices(range(3, 200), k=lengths[n]), 20 + n, (0, 5, 10)[n % 3], n, **sampling
        )
        for n in range(count)
    ]
