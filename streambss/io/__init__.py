"""Readers and writers of files, pipes and devices. This package contains no algorithm."""
