"""Callbacks that guard a training run. Each module imports the library that it plugs into."""
