"""A folder for each queue system. Each is found by its entry point, and no other code names it."""
