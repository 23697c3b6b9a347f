"""Pure functions from a model, a machine and a profile to a manifest."""
