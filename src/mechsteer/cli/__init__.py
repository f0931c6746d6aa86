"""The mechsteer command: parse, call, print."""
