"""Puts Lightning's loops on the core's stepper. Lightning's private names are used only in this package."""
