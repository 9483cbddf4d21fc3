"""What keepstep knows of each engine's insides. Internal: nothing here is a public name."""

from keepstep._engines.inspection import optimized_parameters, parameters_by_module, wrapped_by

__all__ = ["optimized_parameters", "parameters_by_module", "wrapped_by"]
