"""Connecting, typed errors, redaction and the throwaway server."""
