"""What each command does: paths or arrays in, records out."""
