"""Pickles, which are read without importing or calling anything that they name."""
