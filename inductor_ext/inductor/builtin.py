def overrides():
    return ()
def fuse(graph, selector): pass
def simplify(graph, selector): pass
