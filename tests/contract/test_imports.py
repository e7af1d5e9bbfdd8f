"""No module imports itself by way of others, even for its types alone."""

import graphlib

import grimp


def test_there_are_no_import_circles():
    graph = grimp.build_graph("ofu", cache_dir=None)
    # The package's own names are imported on first use, so nothing waits for them.
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules - {"ofu"}}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("ofu.engine.context") < order.index("ofu.engine.adapter")
