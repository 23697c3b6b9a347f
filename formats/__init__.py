"""Files and their data types: models, quant types, profiles, machines, manifest and artifact."""
