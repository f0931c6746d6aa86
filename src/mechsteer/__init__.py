"""Activation traces, steering vectors and honest measurements for TransformerLens."""
