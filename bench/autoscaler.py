"""Scales a simulated fleet on `workers_needed`, as the KEDA object in deploy/ does a real one."""

from collections import deque
from typing import NamedTuple

from .simulator import Simulation

POLL_S = 15.0
# The fleet shrinks only to the highest need of this long.
HOLD_S = 300.0


class Sample(NamedTuple):
    at_s: float
    needed: int
    workers: int
    waiting: int


class Autoscaler:
    def __init__(self, world: Simulation, most: int, start_s: float) -> None:
        self.samples: list[Sample] = []
        self._world = world
        self._most = most
        self._start_s = start_s
        self._needs: deque[int] = deque(maxlen=int(HOLD_S / POLL_S))
        # When each of the workers that are starting will be up.
        self._starting: deque[float] = deque()
        self._poll()

    def _poll(self) -> None:
        world, starting = self._world, self._starting
        while starting and starting[0] <= world.now:
            starting.popleft()
            world.add_worker()
        self._needs.append(needed := world.workers_needed())
        wanted = min(self._most, max(self._needs))
        while len(world.workers) + len(starting) < wanted:
            starting.append(world.now + self._start_s)
        while len(world.workers) + len(starting) > wanted:
            starting.pop() if starting else world.remove_worker()
        at_s = world.now - world.scenario.starts_at
        self.samples.append(Sample(round(at_s), needed, len(world.workers), len(world.backlog)))
        world.after(POLL_S, self._poll)
