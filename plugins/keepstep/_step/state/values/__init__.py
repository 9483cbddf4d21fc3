"""The one mechanism that saves, compares and restores the value of a name in a namespace.

A `Variable` is such a name. A `Saved` is what one variable held. A `Watcher` pairs many of the two, and its
subclasses elsewhere only choose which variables to save, and which changes to undo.

    variables.py     `Variable`: a global, a closure's cell, an attribute or a key of a dict.
    bytecode.py      Which variables and attributes a function names.
    watcher.py       `Watcher`, `Saved`, and the saved forms of a plain value and of a random generator.
    places.py        The watcher of variables that are found anew each time, by their paths.
    arrays.py        The saved form of tensors and arrays that must not be kept alive.
    held.py          The saved form of tensors that may be kept alive, as a module's own are.
    collections.py   The saved form of a list, dict, deque or set.
    host_copies.py   A tensor's values on the host.
    refusing.py      The error for what cannot be put back.
"""
