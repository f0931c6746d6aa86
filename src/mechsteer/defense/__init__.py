"""Building a defense, attacking it and hardening it."""
