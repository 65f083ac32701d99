"""Readers that convert datasets, on disk or in memory, to `Boxes`."""
