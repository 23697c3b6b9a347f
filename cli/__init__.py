"""The strata-compile command: a short module per subcommand."""
