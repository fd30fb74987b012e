import graphlib
import json
import subprocess
import sys

# This runs in a process of its own, as grimp leaves threads, after which no run could fork.
PRINT_IMPORTS = """
import json, grimp
graph = grimp.build_graph("budwood", cache_dir=None)
print(json.dumps({m: list(graph.find_modules_directly_imported_by(m)) for m in graph.modules}))
"""


def test_no_modules_import_each_other_in_a_cycle():
    """This counts the imports inside functions, and those for type checking, too."""
    imports = json.loads(subprocess.check_output([sys.executable, "-c", PRINT_IMPORTS]))
    order = list(graphlib.TopologicalSorter(imports).static_order())  # A cycle raises an error.
    assert order.index("budwood.protocol.events") < order.index("budwood.core.machine")
