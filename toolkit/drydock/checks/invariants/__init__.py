"""What must be true of a healthy database: for every target, and for each."""
