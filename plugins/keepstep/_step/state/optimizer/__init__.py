"""What a step changes in and around optimizers.

schedules.py           Learning rates and the counts of schedulers.
outside_gradients.py   The gradients of weights outside the model, which no engine drops.
manual_updates.py      Stops an update by hand from a gradient that could not be taken back.
"""
