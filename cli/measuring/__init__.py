"""Times generated experts on this machine's cards, which takes both codegen and the runtime."""
