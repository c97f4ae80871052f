"""Invariants and rehearsal."""
