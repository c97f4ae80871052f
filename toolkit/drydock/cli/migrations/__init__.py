"""Commands that install and migrate schemas."""
