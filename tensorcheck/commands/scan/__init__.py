"""Scans files, folders, URLs or arrays."""
