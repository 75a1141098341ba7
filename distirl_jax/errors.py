"""Errors caused by user input. The command line prints each as one line."""


class DistIRLError(ValueError):
    """Base class of every error that the caller can fix."""


class ConfigError(DistIRLError):
    """A setting is unknown or out of range."""


class DataError(DistIRLError):
    """Demonstrations or query inputs are invalid."""


class RunError(DistIRLError):
    """A run cannot be opened, written or finished."""


class DivergenceError(RunError):
    """Training produced non-finite values for every seed."""


class ConvergenceWarning(UserWarning):
    """An exact fit has not converged."""
