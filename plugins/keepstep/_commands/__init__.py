"""The commands: `keepstep check` is in `check`, and `keepstep run` in `run`."""
