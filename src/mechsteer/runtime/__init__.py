"""The only code that knows TransformerLens: load, encode, attach hooks, run, decode."""
