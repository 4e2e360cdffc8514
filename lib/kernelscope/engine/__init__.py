"""Running a call another way, judging what comes of it, and finding the cause."""
