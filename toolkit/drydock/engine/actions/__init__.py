"""An action is one small class that knows how to describe, apply, verify and undo itself."""
