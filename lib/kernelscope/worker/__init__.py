"""Running probes in processes of their own, within an allowance of time."""
