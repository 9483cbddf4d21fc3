"""The epoch iterator, which pads short ranks and resumes. Start with `epoch.py`.

An adapter describes its loaders in a `Source`, and reads them through an `Epoch`. Under Lockstep, `padding`
gives all ranks equally many batches. Under ExactResume, a `recorder` follows each fetch so that a checkpoint
can hold a `bookmark`, and `resume` decides what becomes of the bookmark that a checkpoint brings.
"""
