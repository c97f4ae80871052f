"""Writing outcomes to the database: in batches, or inside a handler's own transaction."""
