"""What a plain loop's loss function reads from the code around it.

A trainer's step gets all that it needs in the batch. A plain loop's function also reads the loop's variables,
which have moved on by the time that an earlier batch of the window is replayed.

    closure.py        Calls the function with the outer variables and arguments that it had at first.
    named_values.py   Puts back the tensors and numbers inside those, such as `self.center`.
"""
