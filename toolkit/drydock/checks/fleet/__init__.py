"""Sample workers under a supervisor, with traffic, for the demo, rehearsals and tests."""
