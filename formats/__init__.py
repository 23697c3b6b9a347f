"""Files and their data types: models, weight types, profiles, machines, manifest and artifact."""
