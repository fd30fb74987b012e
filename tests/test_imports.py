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


PRINT_MODULES_OF_A_PLAIN_RUN = """
import sys, budwood as bw
options = {"minimize": "loss", "searcher": "random", "scheduler": None, "quiet": True}
bw.tune(lambda config: 0.0, {"x": bw.uniform(0, 1)}, trials=1, path="run", **options)
print(*sys.modules)
"""
NOT_FOR_A_PLAIN_RUN = (
    "budwood.core.groups",
    "budwood.results.selection",
    "budwood.schedule",
    "budwood.search.tpe",
    "budwood.search.warm_start",
    "budwood.space.scipy_distributions",
    "budwood.space.wandb_distributions",
    "numpy",
    "rich",
)


def test_a_plain_run_imports_no_feature_that_it_does_not_use():
    command = [sys.executable, "-c", PRINT_MODULES_OF_A_PLAIN_RUN]
    modules = subprocess.check_output(command, text=True).split()
    assert "budwood.search.random" in modules
    assert [name for name in modules if name.startswith(NOT_FOR_A_PLAIN_RUN)] == []
