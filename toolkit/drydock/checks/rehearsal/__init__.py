"""Runs a runbook against a sample fleet, kills its executor at every step, and judges what happened."""
