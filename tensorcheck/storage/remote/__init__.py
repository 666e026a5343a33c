"""Files at URLs, read through fsspec."""
