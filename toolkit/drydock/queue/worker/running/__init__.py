"""Running the application's handlers and hooks, and deciding how each attempt ended."""
