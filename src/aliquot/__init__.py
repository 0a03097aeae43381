"""GPU sharing where every share holds."""

__version__ = "0.1.0"
