"""Sending the user's call to a fresh process, with all that a fork would have inherited."""
