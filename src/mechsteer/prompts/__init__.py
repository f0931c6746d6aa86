"""Prompts, their readers and splits, the starter set and the public sets."""
