"""Where bytes come from, and where outputs go: files, URLs, members of archives, and memory."""
