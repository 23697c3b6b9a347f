"""The strata-compile command: a short module per subcommand, with their shared parts in folders."""
