"""Takes a run forward or back, and leaves it in a known state when it cannot go on."""
