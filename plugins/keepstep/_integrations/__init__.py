"""What keepstep knows about the libraries that models and data are built with.

None of these libraries is a dependency. A module here imports one only after it has been handed an object
of that library, or else does without it.
"""
