"""The functions of the Python API. Each checks its arguments, and runs a command on paths or on live objects."""
