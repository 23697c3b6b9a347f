"""The files that describe a machine or a cluster, and the catalogue of cards."""
