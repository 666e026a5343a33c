"""Reports: records in, lines of text out."""
