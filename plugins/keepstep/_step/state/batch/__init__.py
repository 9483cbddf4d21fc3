"""The batch as it arrived. Its step may pop its keys or write to it, and a loader may use its memory again.

snapshot.py   The whole batch, with its containers and objects.
fields.py     One of its tensors or arrays, with a copy on the host.
"""
