"""What the model and the trainer hold, and a step may change.

modules.py        Which modules a step may change, and which of their attributes are the user's.
attributes.py     Plain attributes: numbers, flags, tensors and random generators.
collections.py    The lists, dicts, deques and sets on the top module and the trainer.
buffers.py        Buffers. A large one is copied once, until it is seen to change.
weights.py        Weights that the step itself changes.
side_effects.py   Torchmetrics states, collected outputs, and the train and eval modes.
"""
