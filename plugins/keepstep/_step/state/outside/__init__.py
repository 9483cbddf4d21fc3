"""What the user's code keeps outside the model: in globals, closures, class attributes and helper objects.

tracker.py     `OutsideState` decides which changes a redo must undo. Start reading here.
reach.py       A slow search for all that the user's code can get at, by the names in its bytecode.
search.py      The quick walk that each batch makes from what the slow search has found.
snapshot.py    The values in those places at one moment.
unsaved.py     Watches what has no copy, from a failure on.
iterators.py   Stand-ins that notice when a step takes from an iterator.
injection.py   Tells a failure that a test has raised from a real one.
comparing.py   Compares what two ways of splitting a batch leave behind.
replay.py      A complete snapshot, for the replay that traces a NaN.
"""
