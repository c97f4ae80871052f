"""Tests of what the engine relies on in a target, for its author to run with pytest."""
