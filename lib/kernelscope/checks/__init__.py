"""The correctness checks. None imports another, and `registry` lists them all."""
