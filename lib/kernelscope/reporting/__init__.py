"""Parameters, papermill runs, and the pages made from them."""
