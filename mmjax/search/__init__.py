"""The search over samplers of one flow, which `improve` and a config's run share."""
