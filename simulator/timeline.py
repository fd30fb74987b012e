"""Virtual time."""

import heapq
import itertools
import math


class Timeline:
    """Actions that are due at future times. Time passes only as the actions are run."""

    def __init__(self):
        self.now = 0.0
        self._actions = []
        self._order = itertools.count()

    @property
    def next_time(self):
        """When the next action is due. This is infinite if there is none."""
        return self._actions[0][0] if self._actions else math.inf

    def after(self, delay, action):
        if delay < math.inf:
            heapq.heappush(self._actions, (self.now + delay, next(self._order), action))

    def run_until(self, time):
        while self._actions and self.next_time <= time:
            self.now, _, action = heapq.heappop(self._actions)
            action()
        self.now = max(self.now, time)
