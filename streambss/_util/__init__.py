"""Utilities that are independent of source separation."""
