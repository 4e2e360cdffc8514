"""`kernelscope gpu`: the self-test of everything that needs a GPU."""
