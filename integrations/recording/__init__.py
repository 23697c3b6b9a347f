"""From texts to a trace of the experts that their tokens are routed to."""
