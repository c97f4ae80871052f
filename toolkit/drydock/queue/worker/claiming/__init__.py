"""Getting jobs from the database: how many, when, and what must happen before one may start."""
