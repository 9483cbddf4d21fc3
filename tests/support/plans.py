"""Switches remedies on by hand, for tests of what a remedy does once it is in use."""


def use(guarded, label="train", **fields):
    plans = guarded._session._loop.ladder.plans
    plans[label] = plans[label]._replace(**fields)
