"""Loads a runbook, and finds what is wrong with it before anything is touched."""
