"""Where a call's time and memory go: threads, sizes, overlap, layouts and memory."""
