"""Recording activations, and the store that keeps them."""
