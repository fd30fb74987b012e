import graphlib

import grimp


def test_no_modules_import_each_other_in_a_cycle():
    """This counts the imports inside functions, and those for type checking, too."""
    graph = grimp.build_graph("budwood", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # A cycle raises an error.
    assert order.index("budwood.protocol.events") < order.index("budwood.core.machine")
