"""A whole model as a list of operators, and what follows from that list alone: fused steps and memory."""
