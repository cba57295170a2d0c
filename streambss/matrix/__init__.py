"""Separation of instantaneous mixtures: `Separator`, batch fitting and serialization."""
