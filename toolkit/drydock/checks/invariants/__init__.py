"""What must be true of a healthy database: what an invariant is, and those that every target has."""
