"""What the notebooks study by default: workloads, and re-creations of upstream's old behaviour."""
