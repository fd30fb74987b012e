"""Virtual hosts on which the run must reserve its room, with the real code that does so on Ray."""

from collections import deque
from concurrent.futures import Future

from benchmarks.many_workers.engine import VirtualEngine
from budwood.backends.cluster.engines.ray_calls import CompletionQueue
from budwood.backends.cluster.engines.ray_nodes import RayNodes


class _PlacementGroup:
    """One core. This also stands in for the object reference that `ready` returns."""

    def __init__(self):
        self.node = None
        self.placed = Future()

    def ready(self):
        return self

    def future(self):
        return self.placed


class _Cluster:
    """Stands in for the module `ray`, as far as `RayNodes` uses it. It has no other users."""

    def __init__(self, hosts, costs, clock):
        self.util = self
        self._hosts = hosts
        self._costs = costs
        self._clock = clock
        self._free_cores = deque(spec.host.name for spec in hosts for _ in range(spec.host.cpus))
        self._pending = deque()

    def nodes(self):
        return [
            {
                "NodeID": spec.host.name,
                "NodeManagerHostname": spec.host.name,
                "NodeManagerAddress": spec.address,
                "Resources": {"CPU": spec.host.cpus},
                "Alive": True,
            }
            for spec in self._hosts
        ]

    def available_resources(self):
        return {"CPU": len(self._free_cores)}

    def placement_group(self, bundles, bundle_label_selector):
        self._clock.advance(self._costs.reserve)
        group = _PlacementGroup()
        self._pending.append(group)
        self._place()
        return group

    def placement_group_table(self, group):
        return {"bundles_to_node_id": {0: group.node}}

    def remove_placement_group(self, group):
        self._clock.advance(self._costs.release)
        if group.node is None:
            self._pending.remove(group)
        else:
            self._free_cores.append(group.node)
            self._place()

    def _place(self):
        while self._pending and self._free_cores:
            group = self._pending.popleft()
            group.node = self._free_cores.popleft()
            group.placed.set_result(None)


class VirtualRayEngine(VirtualEngine):
    """Has no fixed hosts, but supplies those on which `cluster` has granted room."""

    def __init__(self, hosts, world, clock, takes_turns):
        super().__init__((), world, clock)
        self.cluster = _Cluster(hosts, world.costs, clock)
        self._completions = CompletionQueue(self.wake)
        self._nodes = RayNodes(self._completions, takes_turns)

    def supply(self, demand):
        return self._nodes.supply(demand)

    def disconnect(self, host):
        self._nodes.release(host)
        super().disconnect(host)

    def wait(self, seconds):
        arrivals = super().wait(seconds)
        self._completions.run_callbacks()
        return arrivals
