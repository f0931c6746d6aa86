"""Operators, gates and the steerer."""
