"""The objects that a trial can reach, each with an address and with what it held at first.

A continued trial runs its function from the top, and so builds the same graph again. An object's
*address* is the path that leads to it, such as `trainer.optimizer.state`. It lets a checkpoint
refer to the object in another process.
"""

from __future__ import annotations

import enum
import gc
import types
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import repeat
from typing import Any, NamedTuple

from budwood.identity.places import is_users_file, is_users_module
from budwood.trial.found import contents, facets, memory
from budwood.trial.found.facets import Facet, Parts
from budwood.trial.found.layouts import SCALARS, Layout, Layouts

_LONGEST_SHARED = 1000
"""A longer container that was there before the call is data, whose items are not looked at."""
_CONTAINERS = (list, dict, tuple, OrderedDict)
_NAMESPACE = Layout((facets.GLOBALS,))
_NO_PARTS: Mapping[Facet, Parts] = types.MappingProxyType({})
_FACETS_WITH_SETTINGS = (facets.ATTRIBUTES, facets.ITEMS, facets.CLASS_ATTRIBUTES)
_LONG_ENOUGH_FOR_DATA = 100
MISSING = object()


class Origin(enum.Enum):
    """How an object came into the graph."""

    SHARED = enum.auto()
    """It was there before the call of the function, so it is never rolled back."""
    NAMED = enum.auto()
    """It was given to `bw.steps`, or is held by such an object."""
    FOUND = enum.auto()


class Step(NamedTuple):
    """The last step of an address, as plain data."""

    facet: str | None
    """None for a root."""
    key: Any
    is_position: bool
    """The key counts the parts, since the part's own key would differ in another process."""
    class_name: str


class Node:
    """An object of the graph.

    Attributes:
        parts: What each facet held at first. A shared object has no such record.
        digest: What the content was at first, or None if it is saved whether or not it changes.
        has_changed: The content has changed once, and is saved from then on with no comparison.
        is_saved_whole: The unchanged parts are saved too, as restoring by name may spoil them.
        table_sample: Some rows of a data frame, as they were at first.
        parts_before_the_call: What a shared object held when it was first seen, by name.
    """

    __slots__ = (
        *("value", "layout", "origin", "class_name", "holder", "facet", "key"),
        *("parts", "digest", "placement", "has_changed", "is_saved_whole"),
        *("table_sample", "parts_before_the_call"),
    )

    def __init__(self, value: Any, layout: Layout, origin: Origin) -> None:
        self.value = value
        self.layout = layout
        self.origin = origin
        self.class_name = type(value).__name__
        self.holder: Node | None = None
        self.facet: Facet | None = None
        self.key: Any = None
        self.parts: dict[Facet, Parts] = {}
        self.digest: Any = None
        self.has_changed = False
        self.is_saved_whole = False
        self.table_sample: str | None = None
        self.parts_before_the_call: Mapping[Facet, Parts] = _NO_PARTS
        self.placement: memory.Placement | None = None

    def lineage(self) -> Iterator[Node]:
        """Yield this node, its holder, and so on up to its root."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.holder

    @property
    def variable(self) -> Node:
        """The node of the variable, global or named object with which the address begins."""
        lineage = list(self.lineage())
        is_in_a_namespace = len(lineage) > 1 and lineage[-1].key[0] in ("frame", "globals")
        return lineage[-2] if is_in_a_namespace else lineage[-1]

    @property
    def label(self) -> str:
        """The address as a user would write it."""
        words = []
        for node in self.lineage():
            if node.facet is not None:
                words.append(label_of(node.facet, node.key))
            elif node.key[0] not in ("frame", "globals"):
                words.append(node.key[1])
        return "".join(reversed(words))


def label_of(facet: Facet, key: Any) -> str:
    return facet.label.format(key) if _is_plain_key(key) else "[...]"


def _is_plain_key(key: Any) -> bool:
    if type(key) is tuple:
        return all(_is_plain_key(item) for item in key)
    return type(key) in SCALARS


class Graph:
    """The nodes, by the ids of their objects. It grows as roots are added.

    Attributes:
        roots: Each root by its key, which is a pair of a kind and a name.
        own: The nodes that are not shared, each after its holder.
        buffers: An array or a tensor in each known block of memory, by the block's address.
    """

    def __init__(self) -> None:
        self.layouts = Layouts()
        self.nodes: dict[int, Node] = {}
        self.roots: dict[tuple[str, str], Node] = {}
        self.own: list[Node] = []
        self.buffers: dict[int, Node] = {}
        self._pending: deque[Node] = deque()
        self._readdressed: set[Node] = set()
        self._long_containers: list[tuple[Node, Facet]] = []
        self._shared_items: dict[int, tuple[tuple[Node, Facet], Any]] = {}
        """The container and the key of each item of a long shared container, by the item's id."""
        self._kept_alive: list[Parts] = []

    def add_root(self, key: tuple[str, str], value: Any, origin: Origin) -> None:
        """Add the value and all that it leads to. An object keeps the first address that it got."""
        known = self.nodes.get(id(value))
        if known is not None:
            self.roots[key] = known
        elif (layout := self.layouts.of(value)) is not None:
            self.start_at(key, value, layout, origin)
            self._add_namespace_behind(value)
        self.walk()

    def add_leaf(self, key: tuple[str, str], value: Any) -> None:
        """Give an address to an object whose state is none of this graph's business."""
        if id(value) not in self.nodes:
            self.start_at(key, value, Layout(), Origin.SHARED)

    def start_at(self, key: tuple[str, str], value: Any, layout: Layout, origin: Origin) -> Node:
        node = self._add(value, layout, origin)
        node.key = key
        self.roots[key] = node
        return node

    def add_namespace(self, namespace: dict[str, Any], origin: Origin) -> None:
        """Add the globals of a module. Functions that came in a pickle have a copy of their own."""
        if id(namespace) in self.nodes:
            return
        name = str(namespace.get("__name__"))
        while ("globals", name) in self.roots:
            name += "'"
        self.start_at(("globals", name), namespace, _NAMESPACE, origin)

    def namespaces(self) -> list[Node]:
        return [node for (kind, _), node in self.roots.items() if kind == "globals"]

    def take_over(self, node: Node, origin: Origin) -> None:
        """Make a shared node the trial's own, from the next `walk` on."""
        node.origin = origin
        self.own.append(node)
        self._pending.append(node)

    def walk(self, takes_shared: bool = False) -> None:
        """Add what the new nodes lead to, the nearest first."""
        # The garbage collector would go through all the new nodes again and again.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            self._walk(takes_shared)
        finally:
            if was_collecting:
                gc.enable()

    def _walk(self, takes_shared: bool) -> None:
        while self._pending:
            node = self._pending.popleft()
            for facet in node.layout.facets:
                parts = facet.read(node.value)
                if node.origin is not Origin.SHARED:
                    node.parts[facet] = parts
                elif len(parts) > _LONGEST_SHARED and facet is not facets.GLOBALS:
                    self._long_containers.append((node, facet))
                    continue
                elif facet in _FACETS_WITH_SETTINGS:
                    node.parts_before_the_call = {facet: parts}
                # The order of a set's members differs between processes, so they get no addresses.
                if facet is facets.MEMBERS or SCALARS.issuperset(map(type, facets.values(parts))):
                    continue
                if len(parts) > _LONG_ENOUGH_FOR_DATA and node.origin is Origin.FOUND:
                    self._index_shared_items()
                for key, part in facets.pairs(parts):
                    if type(part) not in SCALARS and id(part) not in self._shared_items:
                        self._visit(node, facet, key, part, takes_shared)

    def _index_shared_items(self) -> None:
        """The function has a long container of its own, which may be a part of a shared one."""
        while self._long_containers:
            node, facet = container = self._long_containers.pop()
            parts = facet.read(node.value)
            ids = map(id, facets.values(parts))
            keys = parts if isinstance(parts, dict) else range(len(parts))
            has_plain_keys = not isinstance(parts, dict) or SCALARS.issuperset(map(type, parts))
            is_scalars = SCALARS.issuperset(map(type, facets.values(parts)))
            if has_plain_keys and not is_scalars and facet is not facets.MEMBERS:
                self._shared_items.update(zip(ids, zip(repeat(container), keys), strict=True))
                self._kept_alive.append(parts)

    def node_of(self, value: Any) -> Node | None:
        """Returns the object's node. An item of a long shared container gets one only now."""
        node = self.nodes.get(id(value))
        if node is not None or id(value) not in self._shared_items:
            return node
        if self.layouts.of(value) is None:
            return None
        node = Node(value, Layout(), Origin.SHARED)
        (node.holder, node.facet), node.key = self._shared_items[id(value)]
        return node

    def _visit(self, holder: Node, facet: Facet, key: Any, part: Any, takes_shared: bool) -> None:
        node = self.nodes.get(id(part))
        if node is None:
            if type(part) not in _CONTAINERS:
                self._add_namespace_behind(part)
            layout = self.layouts.of(part)
            if layout is None:
                return
            node = self._add(part, layout, holder.origin)
        elif not self._may_get_another_address(node, holder):
            return
        elif takes_shared and not isinstance(part, type | types.FunctionType):
            self.take_over(node, holder.origin)
        elif facet is not facets.VARIABLES or node in holder.lineage():
            return
        else:
            # The variable is the surer address: another trial may have put the object in a cache.
            self._readdressed.add(node)
        node.holder = holder
        node.facet = facet
        node.key = key

    def _may_get_another_address(self, node: Node, holder: Node) -> bool:
        is_newly_held = node.origin is Origin.SHARED and holder.origin is not Origin.SHARED
        return is_newly_held and node.holder is not None and node not in self._readdressed

    def _add_namespace_behind(self, value: Any) -> None:
        if isinstance(value, types.FunctionType) and is_users_file(value.__code__.co_filename):
            self.add_namespace(value.__globals__, Origin.SHARED)
        elif isinstance(value, types.ModuleType) and is_users_module(value):
            self.add_namespace(vars(value), Origin.SHARED)

    def _add(self, value: Any, layout: Layout, origin: Origin) -> Node:
        node = Node(value, layout, origin)
        self.nodes[id(value)] = node
        self._pending.append(node)
        if origin is not Origin.SHARED:
            self.own.append(node)
        if type(value) in _CONTAINERS:
            return node
        if memory.is_dense(value) and value.nbytes and memory.has_plain_buffer(value):
            self.buffers.setdefault(memory.buffer_address(value), node)
        if layout.content is contents.ELEMENTS:
            node.placement = memory.placement(value)
        return node

    def reachable_from(self, values: Iterable[Any]) -> set[int]:
        """Returns the ids of the objects that the values lead to now, short of shared objects."""
        reached: dict[int, Any] = {}
        pending = list(values)
        while pending:
            value = pending.pop()
            layout = self.layouts.of(value)
            if layout is None or id(value) in reached:
                continue
            reached[id(value)] = value
            node = self.node_of(value)
            if node is None or node.origin is not Origin.SHARED:
                for facet in layout.facets:
                    pending += facets.values(facet.read(value))
        return set(reached)

    def is_in_shared_memory(self, array: Any) -> bool:
        """Whether the array is a view of data that was there before the call."""
        holder = self.buffers.get(memory.buffer_address(array))
        return holder is not None and holder.origin is Origin.SHARED

    def first_parts(self, value: Any, facet: Facet) -> Parts:
        """Returns what the object held at first or, if it is shared, what it holds now."""
        node = self.nodes.get(id(value))
        if node is not None and facet in node.parts:
            return node.parts[facet]
        if type(value) in (list, dict) and facet in (facets.LIST, facets.ITEMS):
            return value  # type: ignore[no-any-return]  # A copy of a long one would take time.
        return facet.read(value)

    def last_step(self, node: Node) -> Step:
        if node.holder is None or node.facet is None:
            return Step(None, node.key, False, node.class_name)
        # The keys of torch's hooks come from a counter that runs on from trial to trial.
        is_a_hook = type(node.holder.value) is OrderedDict and type(node.key) is int
        if _is_plain_key(node.key) and not is_a_hook:
            return Step(node.facet.name, node.key, False, node.class_name)
        keys = self.first_parts(node.holder.value, node.facet)
        position = next((index for index, key in enumerate(keys) if key is node.key), -1)
        return Step(node.facet.name, position, True, node.class_name)

    def follow(self, holder: Any, step: Step) -> Any:
        """Returns the object that a step from `holder` leads to, or `MISSING`."""
        if step.facet is None:
            root = self.roots.get(step.key)
            value = MISSING if root is None else root.value
        elif holder is MISSING:
            return MISSING
        else:
            parts = self.first_parts(holder, facets.BY_NAME[step.facet])
            if step.is_position:
                parts = list(facets.values(parts))
            try:
                value = parts[step.key]
            except LookupError:
                return MISSING
        node = self.nodes.get(id(value))
        class_name = type(value).__name__ if node is None else node.class_name
        return value if class_name == step.class_name else MISSING

    def now_at(self, node: Node) -> Any:
        """Returns the object that is at the node's address by now, or `MISSING`."""
        *below_root, root = node.lineage()
        value = root.value
        for each in reversed(below_root):
            assert each.facet is not None
            try:
                value = each.facet.read(value)[each.key]
            except (LookupError, TypeError, AttributeError):
                return MISSING
        return value
