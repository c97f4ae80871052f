"""Runbooks and runs as documents."""
