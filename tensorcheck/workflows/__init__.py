"""The jobs: paths or arrays in, records out."""
