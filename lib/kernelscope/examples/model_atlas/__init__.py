"""The sequence and batch checks over the causal language models of the installed transformers."""
