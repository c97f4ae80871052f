"""Runbooks: loading, journalling and executing them."""
