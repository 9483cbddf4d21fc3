"""Reaches the tensors in batches, outputs and other nested values.

kinds.py           What a container is, what its children are, and how it is rebuilt or refilled.
walker.py          The traversals. A `Walker` differs from another only in which containers it opens.
batches.py         The walker of batches and outputs, with `tensors` and `mapped`.
batch_objects.py   Takes apart an object of an unknown class, such as a graph, and puts it together again.
arrays.py          Treats tensors and NumPy arrays alike.
"""
