"""The clients' methods, by subject. Each describes one call of a SQL function, and does no I/O."""
