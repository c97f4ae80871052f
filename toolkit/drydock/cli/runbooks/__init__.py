"""Commands that run, check and show runbooks."""
