"""Commands and their views. This layer parses and prints; it decides nothing."""
