"""Commands for Drydock's own queue."""
