"""Judging replies, measuring coherence and choosing a strength."""
