"""Puts Composer's loops on the core's stepper. Its Trainer's private names are used only in this package."""
