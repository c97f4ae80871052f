"""Drydock: a PostgreSQL job queue, and the runbooks that operate it."""
