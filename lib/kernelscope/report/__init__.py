"""What people look at: pages, figures, notebook sessions, papermill runs, and the diff of two runs."""
