"""Reads any number of files as one stream of work: on threads or on a cluster, and past what is already known."""
