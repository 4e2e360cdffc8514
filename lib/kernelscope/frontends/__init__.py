"""The ways in from outside Python code: the command, the gate, the pytest plugin and the magic."""
