"""Random state, so that a batch that runs again draws the same numbers.

global_state.py     The process's generators, of Python, NumPy and torch. Bookmarks store them too.
own_generators.py   Generators that the user has made.
"""
